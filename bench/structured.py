"""What a JSON schema costs in decode speed. Target: at most 10%."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import torch

from bench import models
from bench.timing import Row, interleaved
from kvboost_triton import KVBoost

PROMPT = [{"role": "user", "content": "As JSON, list many rivers, each with its name, its length in km and its sea."}]
_FIELDS = {"name": {"type": "string"}, "km": {"type": "integer"}, "sea": {"type": "string", "maxLength": 40}}
_RIVER = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": _RIVER, "minItems": 100}  # so that every answer runs to its limit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5)


def _compare(engine: KVBoost, arguments: argparse.Namespace) -> Iterator[Row]:
    def speed(count: int, **options: Any) -> float:
        results = engine.generate_batch([PROMPT] * count, arguments.tokens, ignore_eos=True, **options)
        return sum((one.generated_tokens - 1) / (one.total_ms - one.ttft_ms) * 1000 for one in results)

    for count in arguments.requests:
        free = functools.partial(speed, count)
        speeds = interleaved({"free": free, "held": functools.partial(free, json_schema=SCHEMA)}, arguments.rounds)
        yield {
            "requests": count,
            "tokens/s": speeds["held"],
            "without a schema": speeds["free"],
            "share": speeds["held"] / speeds["free"],
        }


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    with models.engine(*models.load(arguments.model, device)) as engine:
        return f"{arguments.model}, decoding with a schema", list(_compare(engine, arguments))
