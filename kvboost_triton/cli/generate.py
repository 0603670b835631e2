"""`kvboost-triton generate`: the answer on standard output, and its figures on standard error."""

from __future__ import annotations

import argparse
import sys

from kvboost_triton.cli import chosen, engine_options
from kvboost_triton.engine import KVBoost
from kvboost_triton.options import RequestOptions


def run(arguments: argparse.Namespace) -> int:
    options = chosen(arguments, RequestOptions)
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if not text:
        raise ValueError("the prompt is empty")
    with KVBoost.from_pretrained(arguments.model, **engine_options(arguments)) as engine:
        as_chat = engine.tokenizer.chat_template and not arguments.raw
        generation = engine.submit([{"role": "user", "content": text}] if as_chat else text, **options)
        for piece in generation:
            print(piece, end="", flush=True)
        result = generation.result()
    print()
    print(
        f"{result.prompt_tokens} prompt tokens, first token in {result.ttft_ms:.0f} ms, "
        f"{result.generated_tokens} generated at {result.tokens_per_sec:.1f}/s, backend {engine.backend}",
        file=sys.stderr,
    )
    return 0
