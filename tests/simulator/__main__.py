"""Run a Python script, or a module after -m, on a simulated NVIDIA GPU."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from tests.simulator.settings import ARCHITECTURES, VARIABLE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__, allow_abbrev=False)
    parser.add_argument("--arch", type=int, choices=ARCHITECTURES, help="the compute capability (default: 86)")
    parser.add_argument("--gpus", type=int, help="how many GPUs there are (default: 1)")
    parser.add_argument("--memory", type=float, metavar="GIB", help="the memory of each (default: 8)")
    parser.add_argument("--replay-ms", type=float, help="the time for which a graph keeps its stream busy")
    parser.add_argument("--dry", action="store_true", help="skip kernels and large operations: for memory and counts")
    parser.add_argument("--report", action="store_true", help="print synchronisations and compilations at exit")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    chosen = vars(parser.parse_args())
    module = chosen.pop("module")
    script = chosen.pop("script")
    program = ["-m", *module, *script] if module else script
    if not program:
        parser.error("name a script or a module")
    chosen["memory"] = int((chosen["memory"] or 0) * 2**30)
    os.environ[VARIABLE] = json.dumps({name: value for name, value in chosen.items() if value})

    here = Path(__file__).parent
    folders = str(here / "site"), str(here.parents[1]), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["TRITON_INTERPRET"] = "0"
    os.environ["USE_HUB_KERNELS"] = "0"  # or transformers may download CUDA kernels for a model on the GPU
    os.execv(sys.executable, [sys.executable, *program])


main()
