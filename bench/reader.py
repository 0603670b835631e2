"""Drives the engine's own matching, moving and repair by hand, to get at every answer token's logits.

Nothing that a case computes is published, so each case meets the same cache.
"""

from __future__ import annotations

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
from kvboost_triton.reuse.sequence import SequenceState

ANSWER_TOKENS = 20


@dataclass
class Reading:
    case: Case
    sequence: SequenceState
    answer: list[int]
    logits: list[Tensor]  # along the full prefill's answer

    @property
    def repaired_share(self) -> float:
        counts = np.bincount(self.sequence.prompt_origins, minlength=len(Origin))
        return counts[Origin.REPAIRED] / (counts[Origin.REPAIRED] + counts[Origin.MOVED])


class Reader:
    """Reads cases on an engine. Call its methods in the scheduler's thread."""

    def __init__(self, engine: KVBoost) -> None:
        self.engine, self.inside = engine, Inside(engine)
        self.runner, self.cache = self.inside.runner, self.inside.cache

    def right(self, reading: Reading) -> bool:
        return reading.case.answer is not None and reading.case.answer in self.engine.tokenizer.decode(reading.answer)

    def full(self, cases: Sequence[Case]) -> list[Reading]:
        readings = [self._read(case, None, []) for case in cases]
        self._finish(readings, lambda reading: True, keep_logits=True)
        return readings

    def repaired(self, full: Sequence[Reading], repair: Repair) -> list[Reading]:
        """Feed each case the full prefill's answer in one step. It goes on alone from where it would say otherwise."""
        readings = [self._read(reading.case, repair, reading.answer[:-1]) for reading in full]
        self._finish(readings, lambda reading: reading.case.answer is not None and not self.right(reading))
        return readings

    def _read(self, case: Case, repair: Repair | None, forced: list[int]) -> Reading:
        sequence = self.inside.request(case.prompt, mode="chunk_kv_reuse" if repair else "baseline").sequence
        if not self.cache.admit(sequence, self.cache.look_up(sequence), spare=0):
            raise RuntimeError("the pool is too small for this benchmark")
        if repair:
            if not sequence.spans:
                raise RuntimeError("no moved text was found, so there is nothing to measure")
            if not repair.can_choose(sequence):
                self.runner.forward([lead := sequence.rows(sequence.pending())])
                sequence.advance(lead.positions)
            probe = repair.probe(sequence, len(sequence.tokens))
            sequence.apply_repair(repair.choose(sequence, self.runner.probe(probe).wait() if probe else None))
        self.cache.grow(sequence, ahead=len(forced))
        prompt, fed = sequence.rows(sequence.pending()), sequence.decode_rows(forced)
        tokens, positions = np.append(prompt.tokens, fed.tokens[1:]), np.append(prompt.positions, fed.positions[1:])
        logits = self.runner.forward([fed._replace(tokens=tokens, positions=positions)]).logits
        chosen = logits.argmax(-1).tolist()
        agreed = next((at for at, token in enumerate(forced) if token != chosen[at]), len(forced))
        for token in chosen[: agreed + 1]:
            sequence.append(token)
        return Reading(case, sequence, chosen[: agreed + 1], list(logits))

    def _finish(self, readings: list[Reading], wanted: Callable[[Reading], bool], keep_logits: bool = False) -> None:
        def going(reading: Reading) -> bool:
            return len(reading.answer) < ANSWER_TOKENS and reading.answer[-1] not in self.inside.eos and wanted(reading)

        while active := list(filter(going, readings)):
            for reading in active:
                self.cache.grow(reading.sequence)
            output = self.runner.forward([reading.sequence.decode_rows() for reading in active])
            for reading, logits in zip(active, output.logits, strict=True):
                reading.answer.append(int(logits.argmax()))
                reading.sequence.append(reading.answer[-1])
                if keep_logits:
                    reading.logits.append(logits)
        for reading in readings:
            self.cache.release(reading.sequence)


def divergence(full: Reading, other: Reading) -> tuple[float, float]:
    """The mean KL over the answer's tokens, and the share of them that both would have chosen."""
    expected, got = (torch.stack(reading.logits).double().log_softmax(-1) for reading in (full, other))
    kl = (expected.exp() * (expected - got)).sum(-1).mean()
    return float(kl), float((expected.argmax(-1) == got.argmax(-1)).double().mean())
