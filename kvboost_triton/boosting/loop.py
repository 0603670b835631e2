"""The decoding loop that takes the place of transformers' own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import warnings
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from kvboost_triton import device as devices
from kvboost_triton.boosting.processors import kernel_options, penalised
from kvboost_triton.engine import KVBoost
from kvboost_triton.hf.generation_config import GenerationDefaults
from kvboost_triton.runtime.generation import Generation
from kvboost_triton.runtime.request import Request
from kvboost_triton.runtime.stepwise import StepwiseRequest

Next = Callable[[Tensor, list[bool]], Tensor | None]  # from the batch so far and which rows go on, to their next tokens


def _requests(engine: KVBoost, prompts: list[list[int]], options: dict[str, Any], kind: type[Request]) -> list[Any]:
    """Make requests without the model's defaults, which transformers has put into its processors already."""
    started = time.perf_counter()
    return [engine._request(prompt, options, started, defaults=GenerationDefaults(), kind=kind) for prompt in prompts]


@contextlib.contextmanager
def _running(engine: KVBoost, requests: list[Any]) -> Iterator[list[Generation]]:
    """Run requests until the block ends. No step of theirs outlasts it, since the caller may then change the model."""
    generations = engine._start(requests)
    try:
        yield generations
    finally:
        for generation in generations:
            generation.cancel()
        for request in requests:
            request.channel.outcome.exception()


@contextlib.contextmanager
def _running_ahead(
    engine: KVBoost, rows: list[list[int]], prompts: list[list[int]], options: dict[str, Any]
) -> Iterator[Next]:
    """The engine chooses the tokens, and does not wait for the loop."""
    requests = _requests(engine, prompts, options, Request)
    for request, row in zip(requests, rows, strict=True):  # the penalty covers the tokens that transformers' does
        request.penalise_repeats_of(array("i", row))

    def choose(batch: Tensor, going: list[bool]) -> Tensor | None:
        tokens: list[Any] = []
        for generation, stream, goes in zip(generations, streams, going, strict=True):
            tokens.append(next(stream).token if goes else generation.cancel() or 0)  # type: ignore[func-returns-value]
        return None if None in tokens else torch.tensor(tokens, device=batch.device)  # the context's end

    with _running(engine, requests) as generations:
        streams = [generation._pieces() for generation in generations]
        yield choose


@contextlib.contextmanager
def _in_step(
    engine: KVBoost, prompts: list[list[int]], processors: Any, config: Any, kept: dict[str, list[Tensor]]
) -> Iterator[Next]:
    """The engine gives the logits and waits, while transformers' own processors see the whole batch."""
    with contextlib.closing(_Stepper(engine, prompts)) as stepper:
        yield functools.partial(_choose, stepper, processors, config, kept)


class _Stepper:
    """Gives the logits that follow each row's text, one step after another."""

    def __init__(self, engine: KVBoost, prompts: list[list[int]]) -> None:
        self._engine = engine
        self._texts = [list(prompt) for prompt in prompts]
        self._stack = contextlib.ExitStack()
        self._requests: list[StepwiseRequest] = []

    def next_logits(self, batch: Tensor) -> list[Any] | None:
        """Return a row for each text, or None at the context's end. `batch` ends in the latest tokens."""
        if self._requests:
            self._resume(batch[:, -1].tolist())
        else:
            self._start()
        while True:
            rows = [request.next_logits() for request in self._requests]
            if all(row is not None for row in rows):
                return rows
            if max(map(len, self._texts)) > self._engine._limit:
                return None
            # The engine is being built again, since another call has found the model changed.
            self.close()
            if hooked := self._engine._follow_model():
                raise RuntimeError(f"the model has been given {hooked.hook} in the middle of a call")
            self._start()

    def close(self) -> None:
        self._stack.close()

    def _start(self) -> None:
        engine = self._engine
        self._requests = _requests(engine, self._texts, {"max_new_tokens": engine._limit + 1}, StepwiseRequest)
        with engine._following:
            self._stack.enter_context(_running(engine, self._requests))
            self._worker = engine._worker

    def _resume(self, tokens: list[int]) -> None:
        if max(tokens) >= self._engine._vocab_size:
            raise ValueError(f"the pad token {max(tokens)} is not in the model's vocabulary")
        for text, token in zip(self._texts, tokens, strict=True):
            text.append(token)
        by_request = dict(zip(self._requests, tokens, strict=True))
        self._worker.post(lambda scheduler: scheduler.resume(by_request))


def _choose(
    stepper: _Stepper, processors: Any, config: Any, kept: dict[str, list[Tensor]], batch: Tensor, going: list[bool]
) -> Tensor | None:
    if (rows := stepper.next_logits(batch)) is None:
        return None
    logits = devices.upload(np.stack(rows), batch.device)
    if "logits" in kept:
        kept["logits"].append(logits)
    scores = processors(batch, logits)
    if "scores" in kept:
        kept["scores"].append(scores)
    return torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)


def decode(
    engine: KVBoost,
    batch: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Any:
    """Take the arguments of transformers' `_sample`, and return what it would."""
    config = generation_config
    rows = batch.tolist()
    start = batch.shape[1]
    lengths = [start] * len(rows) if attention_mask is None else attention_mask.sum(1).long().tolist()
    prompts = [row[-length:] for row, length in zip(rows, lengths, strict=True)]
    ends = [token for one in stopping_criteria if hasattr(one, "eos_token_id") for token in one.eos_token_id.tolist()]
    wanted = config.return_dict_in_generate
    kept: dict[str, list[Tensor]] = {
        name: [] for name in ("scores", "logits") if wanted and getattr(config, f"output_{name}")
    }
    going = [True] * len(rows)
    options = None if kept else kernel_options(logits_processor, config, start, ends)
    with devices.on_side_stream(batch.device) as results, contextlib.ExitStack() as stack:
        if options:
            stops = {"ignore_eos": True, "stop_token_ids": [token for token in ends if 0 <= token < engine._vocab_size]}
            choose = stack.enter_context(
                _running_ahead(engine, penalised(rows, logits_processor), prompts, options | stops)
            )
        else:
            choose = stack.enter_context(_in_step(engine, prompts, logits_processor, config, kept))
        # With no end of text there is no padding, and a row that has stopped goes on for as long as any other does.
        while any(going) and (tokens := choose(batch, going if ends else [True] * len(rows))) is not None:
            if ends:
                tokens = tokens.where(batch.new_tensor(going).bool(), config._pad_token_tensor.to(batch.device))
            batch = torch.cat([batch, tokens[:, None]], 1)
            if streamer is not None:
                streamer.put(tokens.cpu())
            stopped = stopping_criteria(batch, tuple(kept["scores"]) if "scores" in kept else None).tolist()
            going = [goes and not stops_now for goes, stops_now in zip(going, stopped, strict=True)]
        results += [batch, *itertools.chain(*kept.values())]
    if any(going):
        warnings.warn(f"the answer has been cut at the engine's context length, {engine._limit}", stacklevel=2)
    if streamer is not None:
        streamer.end()
    return (
        GenerateDecoderOnlyOutput(sequences=batch, **{name: tuple(one) for name, one in kept.items()})
        if wanted
        else batch
    )
