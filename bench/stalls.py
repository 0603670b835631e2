"""Measures how long one API key's heavy requests hold up another key's stream."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from bench import models
from bench.schemas import heavy_schemas, mcp_parameters
from bench.serving import Server, serving
from bench.timing import Row

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8}
Load = tuple[str, list[dict[str, Any]]]  # a route, and the bodies that are sent to it at once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", type=float, default=1, help="of the loads (%(default)s)")


def _loads(scale: float) -> dict[str, Load]:
    def count(at_full_scale: int) -> int:
        return max(1, int(at_full_scale * scale))

    def constrained(schema: dict[str, Any]) -> dict[str, Any]:
        return CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    functions = [{"name": f"tool_{number}", "parameters": mcp_parameters(number)} for number in range(count(2048))]
    tools = [{"type": "function", "function": function} for function in functions]
    schemas = heavy_schemas(scale)
    scored = {"prompt": "a" * count(2000), "echo": True, "logprobs": 2, "n": 128, "max_tokens": 1}
    return {
        "nothing": ("/v1/completions", []),
        "six schemas of pattern properties": ("/v1/chat/completions", [constrained(schemas["pattern properties"])] * 6),
        f"{len(schemas)} kinds of heavy schemas": ("/v1/chat/completions", list(map(constrained, schemas.values()))),
        "a forced call among many tools": (
            "/v1/chat/completions",
            [CHAT | {"tools": tools, "tool_choice": "required"}],
        ),
        "many tools on /v1/responses": (
            "/v1/responses",
            [{"input": "hi", "max_output_tokens": 1, "tools": [{"type": "function", **one} for one in functions]}],
        ),
        "megabytes of digits to count": ("/tokenize", [{"prompt": "1" * count(8_000_000)}]),
        "a prompt's logprobs, 128 times": ("/v1/completions", [scored]),
        "three requests with a large n": ("/v1/completions", [{"prompt": "a", "n": 96, "max_tokens": count(200)}] * 3),
    }


@contextlib.contextmanager
def _posted(server: Server, key: str, path: str, body: bytes) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", path, body, {"content-type": "application/json", "x-api-key": key})
        yield connection.getresponse()


def _measure(server: Server, path: str, bodies: list[dict[str, Any]]) -> tuple[float, float]:
    """Return the longest gap in the other key's stream, and how long the heavy requests have taken."""

    def ask(body: bytes) -> float:
        with _posted(server, "heavy", path, body) as response:
            response.read()
        return time.perf_counter()

    encoded = [json.dumps(body).encode() for body in bodies]
    stream = {"prompt": "a", "max_tokens": 30_000, "logprobs": 0, "stream": True}
    with _posted(server, "modest", "/v1/completions", json.dumps(stream).encode()) as response:
        response.readline()
        with ThreadPoolExecutor(len(bodies) + 1) as threads:
            started = time.perf_counter()
            last = started
            heavy = [threads.submit(ask, body) for body in encoded]
            longest = 0.0
            while last < started + 0.5 or not all(one.done() for one in heavy):
                if not response.readline():
                    raise RuntimeError("the stream has ended before the heavy requests")
                now = time.perf_counter()
                longest = max(longest, now - last)
                last = now
    return longest, max((one.result() for one in heavy), default=started) - started


def _save_toy_model(folder: str) -> None:
    config = models.config_of("toy", vocab_size=258, eos_token_id=None)
    models.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = models.byte_tokenizer()
    tokenizer.eos_token = None  # so that no answer ends early
    tokenizer.chat_template = "{{ messages | tojson }}"
    tokenizer.save_pretrained(folder)


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    flags = "--device", "cpu", "--api-key", "heavy", "--api-key", "modest"
    small_loads = _loads(arguments.scale / 10).values()  # of which the server refuses less
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        _save_toy_model(folder)
        with serving(folder, *flags, OMP_NUM_THREADS="1") as server:
            for (name, load), small_load in zip(_loads(arguments.scale).items(), small_loads, strict=True):
                gap, seconds = _measure(server, *load)
                small_gap, small_seconds = _measure(server, *small_load)
                rows.append(
                    {
                        "the other key sends": name,
                        "longest gap": max(gap, small_gap),
                        "its time": seconds,
                        "at a tenth of the size": small_seconds,
                    }
                )
    return "Seconds, with a toy model on the CPU", rows
