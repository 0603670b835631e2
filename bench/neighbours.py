"""What one API key's heavy requests cost another key's stream. Target: its longest gap grows by under 0.1 s."""

from __future__ import annotations

import contextlib
import http.client
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench.schemas import heavy_schemas, mcp_parameters
from bench.serving import Server, serving

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8}
Load = tuple[str, list[dict[str, Any]]]  # a route, and the bodies that are sent to it at once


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
            started = last = time.perf_counter()
            heavy = [threads.submit(ask, body) for body in encoded]
            longest = 0.0
            while last < started + 0.5 or not all(one.done() for one in heavy):
                if not response.readline():
                    raise RuntimeError("the stream has ended before the heavy requests")
                now = time.perf_counter()
                longest = max(longest, now - last)
                last = now
    return longest, max((one.result() for one in heavy), default=started) - started


def rows(folder: str, scale: float) -> Iterator[tuple[str, float]]:
    """Yield the gap beside each load, and the load's own time at full size and at a tenth of it."""
    flags = "--device", "cpu", "--api-key", "heavy", "--api-key", "modest"
    with serving(folder, *flags, OMP_NUM_THREADS="1") as server:
        for (name, load), tenth in zip(_loads(scale).items(), _loads(scale / 10).values(), strict=True):
            gap, seconds = _measure(server, *load)
            gap_at_a_tenth, seconds_at_a_tenth = _measure(server, *tenth)  # where less is refused
            yield f"another key's longest gap, beside {name}", max(gap, gap_at_a_tenth)
            if load[1]:
                yield f"serving {name}", seconds
                yield f"serving {name}, at a tenth of the size", seconds_at_a_tenth
