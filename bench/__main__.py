from __future__ import annotations

import argparse
import importlib
import json
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table

from kvboost_triton import device as devices
from kvboost_triton import ops

BENCHMARKS = {
    "kernels": "each kernel beside PyTorch's own way of doing its job",
    "ttft": "first-token time and decode speed beside plain transformers",
    "quality": "what moved text costs in KL and accuracy, by strategy and ratio",
    "tiers": "what quantisation costs and saves, and loading from the host and from disk",
    "eviction": "the cache's hit rate beside plain LRU's",
    "awq": "the 4-bit product beside a plain one",
    "streaming": "a streamed 4-bit model within a budget of device memory",
    "oracle": "a real model, quantised by autoawq, beside autoawq's own layers",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    commands = parser.add_subparsers(dest="name", required=True)
    for name, meaning in BENCHMARKS.items():
        command = commands.add_parser(name, help=meaning, description=meaning)
        command.add_argument("--device", help="default: the best one present")
        command.add_argument("--out", type=Path, default=Path("bench/out"), help="where results go (%(default)s)")
        importlib.import_module(f"bench.{name}").add_arguments(command)
    arguments = parser.parse_args()
    device = devices.resolve(arguments.device)
    if device.type == "cuda" and ops.interpreting():
        parser.error("TRITON_INTERPRET is set, and the interpreter's times say nothing about a card")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with devices.using(device):
        title, rows = importlib.import_module(f"bench.{arguments.name}").run(arguments, device)

    hardware = devices.describe(device)
    table = Table(*rows[0], title=f"{title}\n{hardware}")
    for row in rows:
        table.add_row(
            *(
                f"{value:.4g}" if isinstance(value, float) else str("" if value is None else value)
                for value in row.values()
            )
        )
    Console(width=160).print(table)
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    path = arguments.out / f"{arguments.name}.json"
    path.write_text(json.dumps({"title": title, "hardware": hardware, **versions, "rows": rows}, indent=1) + "\n")
    print(f"written to {path}")


main()
