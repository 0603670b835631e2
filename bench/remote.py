"""A first token from a shared server, which another process has filled, beside computing the prompt."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import torch

from bench import models
from bench.inside import Inside
from bench.timing import Row, interleaved
from kvboost_triton import KVBoost

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="SmolLM2-135M", help="a checkpoint, or a shape (%(default)s)")
    parser.add_argument("--tokens", type=int, default=1350)
    parser.add_argument("--rounds", type=int, default=3)


@contextlib.contextmanager
def cache_server(*settings: str, port: int = 0) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """Start Valkey or Redis on loopback. Yields the process and its port."""
    if not PROGRAM:
        raise SystemExit("this needs valkey-server or redis-server: on Debian, apt-get install redis-server")
    with socket.create_server(("127.0.0.1", port)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder, *settings]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.01)
                yield process, port
            finally:
                process.kill()


def _prompt(tokens: int) -> list[int]:
    return np.random.default_rng(0).integers(256, size=tokens).tolist()


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    prompt = _prompt(arguments.tokens)
    (model, tokenizer) = models.load(arguments.model, device)
    with cache_server() as (_, port):
        url = f"redis://127.0.0.1:{port}"
        subprocess.check_call([sys.executable, "-m", __name__, arguments.model, str(device), url, str(len(prompt))])
        with models.engine(model, tokenizer, remote_cache_url=url) as engine:
            Inside(engine).wait_for_storage()

            def fetched() -> float:
                engine.reset_cache()
                result = engine.generate(prompt, 1)
                if result.cached_tokens != len(prompt) - 1:
                    raise RuntimeError(f"only {result.cached_tokens} tokens came from the server")
                return result.ttft_ms

            peers = {"from the server": fetched, "computed": lambda: engine.generate(prompt, 1, "baseline").ttft_ms}
            ms = interleaved(peers, arguments.rounds)
    rows = [
        {"prompt": name, "first token, ms": elapsed, "speed-up": ms["computed"] / elapsed}
        for name, elapsed in ms.items()
    ]
    return f"{models.describe(arguments.model, model)}, {len(prompt)} tokens, a server on loopback", rows


if __name__ == "__main__":  # the other replica
    with KVBoost(*models.load(sys.argv[1], torch.device(sys.argv[2])), remote_cache_url=sys.argv[3]) as writer:
        writer.warm(_prompt(int(sys.argv[4])))
