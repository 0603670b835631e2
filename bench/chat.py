"""Runs chats end to end through `from_pretrained`, one of them with a known document at a new position.

It fails unless each turn reuses what it should, and the exact turns have transformers' logits.
"""

from __future__ import annotations

import argparse
import gc
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from bench import models
from bench.inside import Inside
from bench.timing import Row
from kvboost_triton import device as devices
from kvboost_triton.backend import registry
from kvboost_triton.cli.scenarios import NOTES
from kvboost_triton.engine import KVBoost
from kvboost_triton.loading.status import Status
from kvboost_triton.results import GenerationResult

# The largest difference allowed in an exact turn, as a share of the logits' spread.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


class ChatTurn(NamedTuple):
    prompt: list[int]
    result: GenerationResult
    graph_steps: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"a checkpoint, or random weights in one of {', '.join(models.SHAPES)}")
    parser.add_argument("--tokens", type=int, default=32, help="in each answer (%(default)s)")


def converse(engine: KVBoost, document: str, tokens: int) -> list[ChatTurn]:
    """Run two turns with default options, and then another chat that quotes the document, with approximate reuse."""
    engine.warm(document)
    messages = [{"role": "system", "content": "Be brief."}]
    turns: list[ChatTurn] = []
    for question in "Name a river.", "And a lake?", f"{document}\n\nAt what time does the library open on Monday?":
        quotes_document = document in question
        if quotes_document:
            del messages[1:]  # a chat that only grows would stay exact
        messages.append({"role": "user", "content": question})
        prompt = engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        before = engine.paged_stats()["graph_steps"]
        result = engine.generate(messages, tokens, approximate_reuse=quotes_document)
        turns.append(ChatTurn(prompt, result, int(engine.paged_stats()["graph_steps"] - before)))
        messages.append({"role": "assistant", "content": result.output_text})
    first, second, third = (turn.result for turn in turns)
    if not (first.exact and second.exact and second.cached_tokens >= first.prompt_tokens):
        raise RuntimeError(f"the second turn did not reuse the first exactly: {second}")
    if third.exact or not third.recomputed_tokens or third.cached_tokens <= first.prompt_tokens:
        raise RuntimeError(f"the third turn did not move and repair the document: {third}")
    return turns


@torch.inference_mode()
def beside_transformers(turn: ChatTurn, model: Any) -> Row:
    """Compare a turn with transformers, which reads our answer and says at each token what it would choose."""
    result = turn.result
    answer = turn.result.output_token_ids
    ids = torch.tensor([turn.prompt + answer[:-1]], device=model.device)
    theirs = model(ids, use_cache=False, logits_to_keep=len(answer)).logits[0].float().cpu()
    error = float((torch.as_tensor(result.first_token_logits) - theirs[0]).std() / theirs[0].std())
    if result.exact and not error <= TOLERANCE[model.dtype]:
        raise RuntimeError(f"an exact turn's logits differ from transformers' by {error:.2g} of their spread")
    same = int((theirs.argmax(-1) == torch.tensor(answer)).sum())
    return {
        "prompt": result.prompt_tokens,
        "reused": result.cached_tokens,
        "repaired": result.recomputed_tokens,
        "exact": result.exact,
        "replayed steps": turn.graph_steps,
        "first token, ms": result.ttft_ms,
        "tokens/s": result.tokens_per_sec,
        "tokens as HF": f"{same}/{len(answer)}",
        "logit error": error,
    }


def _check_tuned(statuses: list[Status], turns: list[ChatTurn]) -> None:
    if off := [status for status in statuses if status.cause]:
        raise RuntimeError(f"the engine is not on its tuned path: {off}")
    if not all(turn.graph_steps or turn.result.generated_tokens < 3 for turn in turns):
        raise RuntimeError("a turn replayed no graph")


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, Iterator[Row]]:
    name = arguments.model or models.default(device)
    with tempfile.TemporaryDirectory() as folder:
        source = folder if name in models.SHAPES else name
        for part in models.load(name, device) if name in models.SHAPES else ():
            part.save_pretrained(folder)
        gc.collect()  # so that a small GPU holds one copy of the weights at a time
        devices.release_cached(device)
        with KVBoost.from_pretrained(source, device=device, dtype=models.dtype_for(device)) as engine:
            statuses = list(Inside(engine).statuses.values())
            converse(engine, " ".join(NOTES), arguments.tokens)  # which captures the graphs
            engine.reset_cache()
            turns = converse(engine, " ".join(NOTES), arguments.tokens)
        model, _ = models.load(source, device)

    def rows() -> Iterator[Row]:
        for number, turn in enumerate(turns, 1):
            yield {"turn": number, **beside_transformers(turn, model)}
        if device.type == "cuda" and registry.obstacle(device) is None:
            _check_tuned(statuses, turns)

    states = (f"{status.feature}: {status.state}" for status in statuses)
    return "; ".join([models.describe(name, model), *states]), rows()
