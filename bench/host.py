"""Times the host's share of a request: everything but the model's forward pass.

The model is tiny and its layers are skipped, so the figures hold for any model. On a GPU they include the uploads,
the launches of sampling, and the wait for its result.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import models
from bench.inside import Inside
from bench.timing import Row
from kvboost_triton.backend.timing import wall_ms
from kvboost_triton.cli.scenarios import NOTES
from kvboost_triton.engine import KVBoost
from kvboost_triton.model.step import Inputs, StepOutput

REQUESTS = 32
CONTEXT = 1000
STEPS = 200
CPU = torch.device("cpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cached", type=int, nargs="+", default=[32_000, 100_000, 320_000])
    parser.add_argument("--tokenizer", help="a checkpoint (default: one that is trained on the spot)")
    parser.add_argument("--rounds", type=int, default=15)


def _engine_without_weights(tokenizer: Any, longest: int, device: torch.device) -> KVBoost:
    """Return an engine whose forward pass does nothing."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = models.config_of(
        "SmolLM2-135M", **sizes, head_dim=16, num_hidden_layers=1, max_position_embeddings=2 * longest
    )
    config.eos_token_id = None
    engine = KVBoost(AutoModelForCausalLM.from_config(config), tokenizer, device=device, num_blocks=longest // 4 + 4096)

    def compute(inputs: Inputs, *_: object) -> StepOutput:
        logits = torch.zeros(len(inputs.keep), 256, device=device)
        return StepOutput(logits, logits.new_ones(len(inputs.tokens)))

    vars(Inside(engine).runner)["compute"] = compute
    return engine


def _time_planning(scheduler: Any) -> tuple[list[float], list[float]]:
    """Return lists that get, for each step, when it began, and the ms for choosing, placing and packing its rows."""
    stamps: list[float] = []
    times: list[float] = []
    plan = scheduler.batcher.next_step
    step = scheduler.runner.forward

    def timed(work: Any, *arguments: Any) -> Any:
        started = time.perf_counter()
        result = work(*arguments)
        times.append(1000 * (time.perf_counter() - started))
        if work is step:
            stamps.append(started)
            times.append(times.pop() + times.pop())
        return result

    scheduler.batcher.next_step = functools.partial(timed, plan)
    scheduler.runner.forward = functools.partial(timed, step)
    return stamps, times


def _rows(engine: KVBoost, lengths: list[int], rounds: int) -> Iterator[tuple[str, float]]:
    rng = np.random.default_rng(0)

    def first_token(prompts: list[Any]) -> float:
        results = [engine.generate(prompt, 1) for prompt in prompts]
        if any(result.prompt_tokens - result.cached_tokens > 32 for result in results):
            raise RuntimeError("the prompt was not reused")
        return statistics.median(result.ttft_ms for result in results)

    for length in lengths:
        engine.warm(known := rng.integers(256, size=length).tolist())
        prompts = [known + rng.integers(256, size=16).tolist() for _ in range(rounds)]
        yield f"first token, {length} cached ids + 16 new", first_token(prompts)
        engine.reset_cache()

    words = " ".join(NOTES).split()
    text = " ".join(rng.choice(words, lengths[0]))
    text = engine.tokenizer.decode(engine.tokenizer.encode(text, verbose=False)[: lengths[0]])
    count = engine.warm(text).token_count
    yield f"first token, a known text of {count} tokens", first_token([f"{text} {n}?" for n in range(rounds)])
    whole = [wall_ms(lambda: engine.tokenizer(text, verbose=False), CPU) for _ in range(min(rounds, 5))]
    yield "tokenising that text whole", statistics.median(whole)

    stamps, planning = _time_planning(Inside(engine).scheduler)
    engine.generate_batch(rng.integers(256, size=(REQUESTS, CONTEXT)).tolist(), STEPS)
    yield f"scheduling a decode step of {REQUESTS} requests", statistics.median(planning[-STEPS:])
    yield "that whole step, with sampling and text", 1000 * float(np.median(np.diff(stamps[-STEPS:])))


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    name = arguments.tokenizer
    tokenizer = AutoTokenizer.from_pretrained(name) if name else models.word_tokenizer()
    with _engine_without_weights(tokenizer, max(*arguments.cached, CONTEXT), device) as engine:
        rows = [{"work": work, "ms": ms} for work, ms in _rows(engine, arguments.cached, arguments.rounds)]
    return f"Host work on {engine.device}, from the call to the token, with no forward pass", rows
