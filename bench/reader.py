"""Sends cases through an engine's scheduler by hand, to get at every answer token's logits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor

from bench.cases import Case
from bench.inside import Inside
from kvboost_triton.engine import KVBoost
from kvboost_triton.model.sampling import SampledToken
from kvboost_triton.reuse.sequence import SequenceState

ANSWER_TOKENS = 20


@dataclass
class Reading:
    case: Case
    sequence: SequenceState
    answer: list[int]
    logits: list[Tensor]  # along the full prefill's answer
    computed: int  # rows of the prompt, each as often as it went through the model


class Reader:
    """Reads cases on an engine. Call its methods in the scheduler's thread."""

    def __init__(self, engine: KVBoost) -> None:
        self.engine = engine
        self.inside = Inside(engine)
        self.runner = self.inside.runner
        self.cache = self.inside.cache

    def right(self, reading: Reading) -> bool:
        (_, answer, forbidden) = reading.case
        text = self.engine.tokenizer.decode(reading.answer)
        return answer is not None and answer in text and not (forbidden and forbidden in text)

    def full(self, cases: Sequence[Case]) -> list[Reading]:
        readings = [self._read(case, "baseline") for case in cases]
        self._finish(readings, lambda reading: True, keep_logits=True)
        return readings

    def reusing(self, full: Sequence[Reading], is_loop: bool) -> list[Reading]:
        """Feed each case the full prefill's answer in one step. It goes on alone from where it would say otherwise."""
        readings = []
        with contextlib.nullcontext() if is_loop else self._leaving_no_trace():
            for expected in full:
                readings.append(reading := self._read(expected.case, "chunk_kv_reuse"))
                self.cache.note_visit(reading.sequence)
                self._follow(reading, expected.answer[:-1])
        self._finish(readings, lambda got: got.case.answer is not None and (got.case.forbidden or not self.right(got)))
        return readings

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        with mock.patch.object(self.cache, "publish"), mock.patch.object(self.cache, "note_visit"):
            yield

    def _read(self, case: Case, mode: str) -> Reading:
        """Run a request to its first token, and take it from the scheduler with its pages."""
        scheduler = self.inside.scheduler
        counts = scheduler.stats
        request = self.inside.request(case.prompt, mode=mode, max_new_tokens=2)
        before = counts["computed_tokens"]
        choices: list[SampledToken] = []
        request.accept = choices.append
        scheduler.submit([request])
        while not choices:
            scheduler.step()
            if request.channel.outcome.done():
                raise RuntimeError(f"a case has failed: {request.channel.outcome.exception()}")
        del scheduler.running[request]
        first = torch.tensor(choices[0].logits, device=self.engine.device)
        request.sequence.append(choices[0].token)
        return Reading(case, request.sequence, [choices[0].token], [first], counts["computed_tokens"] - before)

    def _follow(self, reading: Reading, forced: list[int]) -> None:
        if not forced:
            return
        self._grow(reading, len(forced))
        rows = reading.sequence.decode_rows(forced[1:])
        rows.tokens[0] = forced[0]
        reading.logits += self.runner.forward([rows]).logits.float().clone()
        for token, logits in zip(forced, reading.logits[1:], strict=True):
            if token != reading.answer[-1]:
                break
            self._append(reading, logits)

    def _grow(self, reading: Reading, ahead: int = 0) -> None:
        if not self.cache.grow(reading.sequence, ahead):
            raise RuntimeError("the pool is too small for this benchmark")

    def _append(self, reading: Reading, logits: Tensor) -> None:
        reading.answer.append(int(logits.argmax()))
        reading.sequence.append(reading.answer[-1])

    def _finish(self, readings: list[Reading], wanted: Callable[[Reading], object], keep_logits: bool = False) -> None:
        def going(reading: Reading) -> object:
            return len(reading.answer) < ANSWER_TOKENS and reading.answer[-1] not in self.inside.eos and wanted(reading)

        while active := list(filter(going, readings)):
            for reading in active:
                self._grow(reading)
            output = self.runner.forward([reading.sequence.decode_rows() for reading in active])
            for reading, logits in zip(active, output.logits.float().clone(), strict=True):
                self._append(reading, logits)
                if keep_logits:
                    reading.logits.append(logits)
        for reading in readings:
            self.cache.release(reading.sequence)


def divergence(full: Reading, other: Reading) -> tuple[float, float]:
    """The mean KL over the answer's tokens, and the share of them that both would have chosen."""
    expected, got = (torch.stack(reading.logits).double().log_softmax(-1) for reading in (full, other))
    kl = (expected.exp() * (expected - got)).sum(-1).mean()
    return float(kl), float((expected.argmax(-1) == got.argmax(-1)).double().mean())
