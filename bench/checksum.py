"""What the check of a caller's model adds to each call, beside one decode step of the same engine."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable

import torch

from bench import models
from bench.inside import Inside
from bench.timing import Row, interleaved
from kvboost_triton.backend.timing import wall_ms
from kvboost_triton.engine import KVBoost
from kvboost_triton.layers.parts import tensors
from kvboost_triton.loading import watch

PROMPT = list(range(1, 17))
DECODE_STEPS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a checkpoint or a shape (default: Qwen2.5-3B on a GPU, or else SmolLM2-135M)")
    parser.add_argument("--rounds", type=int, default=9)


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    name = arguments.model or ("Qwen2.5-3B" if device.type == "cuda" else "SmolLM2-135M")
    model, tokenizer = models.load(name, device)
    with KVBoost(model, tokenizer, num_blocks=64) as engine:

        def decode_step_ms() -> float:
            result = engine.generate(PROMPT, 1 + DECODE_STEPS, ignore_eos=True)
            return (result.total_ms - result.ttft_ms) / DECODE_STEPS

        works: dict[str, Callable[[], float]] = {
            "a decode step": decode_step_ms,
            "the check": functools.partial(wall_ms, Inside(engine).follow_model, device),
            "its walk over the modules": functools.partial(wall_ms, lambda: watch.outline(model), device),
        }
        times = interleaved(works, arguments.rounds)
    gigabytes = sum(tensor.nbytes for tensor in tensors(model)) / 1e9
    rows = [{"work": work, "ms": ms, "decode steps": ms / times["a decode step"]} for work, ms in times.items()]
    return f"The check of {models.describe(name, model)}, with {gigabytes:.2f} GB of weights", rows
