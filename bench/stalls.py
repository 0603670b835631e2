"""What one slow or greedy party costs the others, and what ten times the load costs.

A stream that uses no cache runs beside each kind of slow storage. Target: its longest gap grows by under 0.1 s.
/health is asked beside each kind of heavy request. Target: it answers within 0.5 s.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import http.client
import json
import socket
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from bench import models, neighbours, parsing
from bench.inside import Inside
from bench.remote import PROGRAM, cache_server
from bench.serving import serving
from bench.timing import Row
from kvboost_triton import Generation, KVBoost
from kvboost_triton.backend.timing import wall_ms
from kvboost_triton.storage.disk_files import LOCK
from kvboost_triton.text.detokenizer import Decoder, Detokenizer

CPU = torch.device("cpu")
DELAY_SECONDS = 0.2
Start = Callable[..., KVBoost]
RNG = np.random.default_rng(0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", type=float, default=1, help="of the loads and the waits (%(default)s)")


def _tokens(count: int) -> list[int]:
    return RNG.integers(256, size=count).tolist()


@contextlib.contextmanager
def _delayed(port: int) -> Iterator[int]:
    """A proxy on loopback that holds back each answer of a server. Yields its port."""

    def relay(source: socket.socket, target: socket.socket, seconds: float) -> None:
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 22):
                time.sleep(seconds)
                target.sendall(data)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                for ends in (client, server, 0), (server, client, DELAY_SECONDS):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]


def _longest_gap(engine: KVBoost, beside: Callable[[], object]) -> float:
    stamps = list[float]()
    begun = threading.Event()

    def note(token: int) -> None:
        stamps.append(time.perf_counter())
        begun.set()

    stream = engine.submit([1], 30_000, "baseline", on_token=note)
    begun.wait()
    beside()
    stream.cancel()
    stream.result()
    return float(np.diff(stamps).max())


def _storage(start: Start, scale: float) -> Iterator[tuple[str, float]]:
    def prompts(engine: KVBoost) -> Callable[[], object]:
        return lambda: [engine.generate(_tokens(60), 4) for _ in range(30)]

    with start() as engine:
        yield "longest gap, usually", _longest_gap(engine, prompts(engine))
        yield "30 short prompts, usually", wall_ms(prompts(engine), CPU) / 1000
    if PROGRAM:
        with cache_server() as (_, port), _delayed(port) as slow:
            with start(remote_cache_url=f"redis://127.0.0.1:{slow}") as engine:
                yield "30 short prompts, with a server that answers in 0.2 s", wall_ms(prompts(engine), CPU) / 1000
            with start(remote_cache_url=f"redis://127.0.0.1:{slow}") as engine:
                yield "longest gap, with that server", _longest_gap(engine, prompts(engine))

    def locked(engine: KVBoost, folder: str, work: Callable[[list[int]], object]) -> None:
        with ThreadPoolExecutor() as thread, filelock.FileLock(Path(folder, LOCK)):
            engine.warm(text := _tokens(300))
            thread.submit(work, text)
            time.sleep(4 * scale)

    works: dict[str, Callable[[KVBoost, list[int]], object]] = {
        "flush()": lambda engine, text: engine.flush(),
        "a hit on text still to be written": lambda engine, text: engine.generate(text, 4),
        "reset_cache()": lambda engine, text: engine.reset_cache(),
    }
    for name, work in works.items():
        with tempfile.TemporaryDirectory() as folder, start(disk_cache_dir=folder, max_chunks=0) as engine:
            beside = functools.partial(locked, engine, folder, functools.partial(work, engine))
            yield f"longest gap, with the folder locked and {name}", _longest_gap(engine, beside)


def _load(start: Start, tokenizer: Any, scale: float) -> Iterator[tuple[str, float]]:
    def cancel(count: int) -> float:
        with start(max_batch_size=1) as engine:
            queued = [engine.submit([1], 30_000) for _ in range(count)][::-1]
            return wall_ms(lambda: [*map(Generation.cancel, queued), *map(Generation.result, queued)], CPU)

    def decode(token: int, count: int) -> float:
        return wall_ms(functools.partial(list, map(Detokenizer(Decoder(tokenizer), ()).add, [token] * count)), CPU)

    def fill(count: int) -> float:
        with tempfile.TemporaryDirectory() as folder, start(disk_cache_dir=folder, chunk_size=16) as engine:
            Inside(engine).wait_for_storage()
            warming = wall_ms(lambda: [engine.warm(_tokens(800)) for _ in range(count // 50)], CPU)
            return warming + wall_ms(engine.flush, CPU)

    loads: dict[str, tuple[Callable[[int], float], int]] = {
        "cancelling {} queued requests": (cancel, 20_000),
        "decoding {} special tokens": (functools.partial(decode, tokenizer.bos_token_id), 10_000),
        "decoding {} invalid bytes": (functools.partial(decode, tokenizer.convert_tokens_to_ids("\xff")), 10_000),
        "filling {} chunks with the disk on": (fill, 50_000),
    }
    for name, (measure, most) in loads.items():
        for count in int(most * scale) // 10, int(most * scale):
            yield name.format(count), measure(count) / 1000


def _health(folder: str, scale: float) -> Iterator[tuple[str, float]]:
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    nested = [[()] * 1000] * 2000
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(nested)}}]}
    bodies = {
        "780,000 unknown keys": {**chat, **{f"{key:x}": 0 for key in range(780_000)}},
        "199,000 unknown keys": {**chat, **{f"{key:x}": 0 for key in range(199_000)}},
        "6 MB of nested lists in metadata": {**chat, "metadata": nested},
        "1,000,000 numbers in metadata": {**chat, "metadata": [0.5] * 1_000_000},
        "6 MB of nested lists in a call's arguments": {**chat, "messages": [call]},
        "a whole answer with logprobs": {
            **chat,
            "max_tokens": int(1000 * scale),
            "n": 64,
            "logprobs": True,
            "top_logprobs": 20,
        },
    }
    with serving(folder, "--device", "cpu", OMP_NUM_THREADS="1") as server, ThreadPoolExecutor() as thread:

        def ask(path: str, body: bytes | None = None) -> None:
            with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
                connection.request("POST" if body else "GET", path, body, {"content-type": "application/json"})
                connection.getresponse().read()

        for name, body in bodies.items():
            heavy = thread.submit(ask, "/v1/chat/completions", json.dumps(body, separators=(",", ":")).encode())
            waits = [0.0]
            while not heavy.done():
                waits.append(wall_ms(lambda: ask("/health"), CPU) / 1000)
                time.sleep(0.01)
            heavy.result()
            yield f"slowest /health, beside {name}", max(waits)


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    config = models.config_of("toy", vocab_size=258, eos_token_id=None)
    model = models.AutoModelForCausalLM.from_config(config).to(device)
    tokenizer = models.byte_tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = None, "{{ messages | tojson }}"  # so that no answer ends early
    start = functools.partial(KVBoost, model, tokenizer, num_blocks=4096)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        parts = (
            _storage(start, arguments.scale),
            _load(start, tokenizer, arguments.scale),
            _health(folder, arguments.scale),
            neighbours.rows(folder, arguments.scale),
            parsing.rows(arguments.scale),
        )
        rows = [{"measure": name, "value": seconds} for part in parts for name, seconds in part]
    return "Seconds, on a toy model", rows
