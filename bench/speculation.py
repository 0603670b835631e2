"""Times what changes the speed of decoding: speculative drafts or, with --schema, a JSON schema."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import torch

from bench import models
from bench.timing import Row, interleaved
from kvboost_triton import KVBoost, SpeculativeConfig
from kvboost_triton.cli.scenarios import CODE, NOTES

_FUNCTIONS = CODE[CODE.index("def borrow") : CODE.index("def give_back")]
PROMPTS = {
    "copying a passage": f"Original:\n{NOTES[1]}\n\nExact copy:\nBorrowing. A member",
    "editing a passage": f"{_FUNCTIONS}# The same functions, with `member` renamed to `reader`:\n\ndef borrow(reader,",
    "free text, a story": [{"role": "user", "content": "Write a story about a lighthouse keeper."}],
    "free text, an explanation": [{"role": "user", "content": "Explain in detail why the sea is salty."}],
}
SCHEMA_PROMPT = "As JSON, list many rivers, each with its name, its length in km and its sea."
_FIELDS = {"name": {"type": "string"}, "km": {"type": "integer"}, "sea": {"type": "string", "maxLength": 40}}
_RIVER = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": _RIVER, "minItems": 100}  # so that every answer runs to its limit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it needs real weights")
    parser.add_argument("--draft-model", help="default: prompt lookup")
    parser.add_argument("--tokens", type=int, help="in each answer (default: 96, or 64 with --schema)")
    parser.add_argument("--schema", action="store_true", help="time a JSON schema in place of drafts")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8], help="at once, with --schema")
    parser.add_argument("--rounds", type=int, default=3)


def _compare_drafts(plain: KVBoost, drafting: KVBoost, tokens: int, rounds: int) -> Iterator[Row]:
    for name, prompt in PROMPTS.items():
        answers: set[tuple[int, ...]] = set()

        def speed(engine: KVBoost, prompt: Any = prompt, answers: set[tuple[int, ...]] = answers) -> float:
            engine.reset_cache()  # so the prompt is read each time, by a draft model too
            result = engine.generate(prompt, tokens)
            answers.add(tuple(result.output_token_ids))
            return result.tokens_per_sec

        peers = {"plain": functools.partial(speed, plain), "drafting": functools.partial(speed, drafting)}
        speeds = interleaved(peers, rounds)
        stats = drafting.cache_stats()
        yield {
            "text": name,
            "tokens/s": speeds["drafting"],
            "without drafts": speeds["plain"],
            "speed-up": speeds["drafting"] / speeds["plain"],
            "drafted": stats["drafted_tokens"],
            "accepted": stats["accepted_tokens"],
            "same answer": len(answers) == 1,
        }


def _compare_schema(engine: KVBoost, counts: list[int], tokens: int, rounds: int) -> Iterator[Row]:
    chat = [{"role": "user", "content": SCHEMA_PROMPT}]

    def speed(count: int, **options: Any) -> float:
        results = engine.generate_batch([chat] * count, tokens, ignore_eos=True, **options)
        return sum((one.generated_tokens - 1) / (one.total_ms - one.ttft_ms) * 1000 for one in results)

    for count in counts:
        free = functools.partial(speed, count)
        speeds = interleaved({"free": free, "held": functools.partial(free, json_schema=SCHEMA)}, rounds)
        yield {
            "requests": count,
            "tokens/s": speeds["held"],
            "without a schema": speeds["free"],
            "share": speeds["held"] / speeds["free"],
        }


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    model, tokenizer = models.load(arguments.model, device)
    if arguments.schema:
        with models.engine(model, tokenizer) as engine:
            rows = list(_compare_schema(engine, arguments.requests, arguments.tokens or 64, arguments.rounds))
        return f"{arguments.model}, decoding with a schema", rows
    config = SpeculativeConfig(arguments.draft_model)
    with (
        models.engine(model, tokenizer) as plain,
        models.engine(model, tokenizer, speculative_config=config) as drafting,
    ):
        rows = list(_compare_drafts(plain, drafting, arguments.tokens or 96, arguments.rounds))
    return f"{arguments.model}, drafts from {arguments.draft_model or 'prompt lookup'}, cold prompts", rows
