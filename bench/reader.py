"""Drives the engine's own matching, moving and repair by hand, to get at every answer token's logits.

Nothing that a case computes is published, so each case meets the same cache.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bench.cases import Case
from bench.inside import Inside
from kvboost_triton.engine import KVBoost
from kvboost_triton.results import Origin
from kvboost_triton.reuse.repair import Repair
from kvboost_triton.runtime.request import Placement, Request

ANSWER_TOKENS = 20


@dataclass
class Reading:
    case: Case
    request: Request
    place: Placement
    logits: list[Tensor]  # along the full prefill's answer

    @property
    def repaired_share(self) -> float:
        counts = np.bincount(self.request.origins, minlength=len(Origin))
        return counts[Origin.REPAIRED] / (counts[Origin.REPAIRED] + counts[Origin.MOVED])

    @property
    def answer(self) -> list[int]:
        return self.request.tokens[self.request.prompt_length :].tolist()


class Reader:
    """Reads cases on an engine. Call its methods in the scheduler's thread."""

    def __init__(self, engine: KVBoost) -> None:
        self.engine, self.inside = engine, Inside(engine)
        self.model, self.memory = self.inside.runner, self.inside.cache

    def right(self, reading: Reading) -> bool:
        return reading.case.answer is not None and reading.case.answer in self.engine.tokenizer.decode(reading.answer)

    def full(self, cases: Sequence[Case]) -> list[Reading]:
        readings = [self._read(case, None, []) for case in cases]
        self._finish(readings, lambda reading: True, keep_logits=True)
        return readings

    def repaired(self, full: Sequence[Reading], repair: Repair) -> list[Reading]:
        """Each is fed the full prefill's answer in one step. It goes on alone from where it would say otherwise."""
        readings = [self._read(own.case, repair, own.answer[:-1]) for own in full]
        self._finish(readings, lambda reading: reading.case.answer is not None and not self.right(reading))
        return readings

    def _read(self, case: Case, repair: Repair | None, forced: list[int]) -> Reading:
        request = self.inside.request(case.prompt, mode="chunk_kv_reuse" if repair else "baseline")
        place, prefix = self.memory.look_up(request)
        if not self.memory.place(request, place, prefix, spare=0):
            raise RuntimeError("the pool is too small for this benchmark")
        if repair:
            if not place.spans:
                raise RuntimeError("no moved text was found, so there is nothing to measure")
            if not repair.can_choose(place):
                lead = place.rows(request, place.pending(request))
                self.model.forward([lead])
                place.advance(lead.positions)
            repair.choose(request, place, len(request.tokens))
            self.memory.settle(request, place)
        length = len(request.tokens)
        positions = np.concatenate([place.pending(request), np.arange(length, length + len(forced))])
        request.tokens.extend(forced)
        self.memory.grow(request, place)
        rows = place.rows(request, positions)._replace(wants_logits=len(forced) + 1)
        logits = self.model.forward([rows]).logits
        own = logits.argmax(-1).tolist()
        agreed = next((at for at, token in enumerate(forced) if token != own[at]), len(forced))
        request.tokens[length:] = array("i", own[: agreed + 1])
        return Reading(case, request, place, list(logits))

    def _finish(self, readings: list[Reading], wanted: Callable[[Reading], bool], keep_logits: bool = False) -> None:
        def going(reading: Reading) -> bool:
            return len(reading.answer) < ANSWER_TOKENS and reading.answer[-1] not in self.inside.eos and wanted(reading)

        while active := list(filter(going, readings)):
            for own in active:
                self.memory.grow(own.request, own.place)
            parts = [own.place.rows(own.request, np.array([len(own.request.tokens) - 1])) for own in active]
            for own, logits in zip(active, self.model.forward(parts).logits, strict=True):
                own.request.tokens.append(int(logits.argmax()))
                if keep_logits:
                    own.logits.append(logits)
        for own in readings:
            self.memory.release(own.request, own.place)


def divergence(full: Reading, other: Reading) -> tuple[float, float]:
    """The mean KL over the answer's tokens, and the share of them that both would have chosen."""
    expected, got = (torch.stack(own.logits).double().log_softmax(-1) for own in (full, other))
    kl = (expected.exp() * (expected - got)).sum(-1).mean()
    return float(kl), float((expected.argmax(-1) == got.argmax(-1)).double().mean())
