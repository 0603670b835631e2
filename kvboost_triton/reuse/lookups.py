"""Asks the storage tiers about each sequence, once, while the others go on."""

from __future__ import annotations

import time
from concurrent.futures import Future
from typing import NamedTuple

from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.reuse.patience import Patience
from kvboost_triton.reuse.sequence import SequenceState

FEWEST_TOKENS = 16  # that must be unknown for a lookup to be made


class _Asked(NamedTuple):
    answers: dict[str, Future[None]]  # by tier
    started: float
    seconds: float  # for which they are waited for


class Lookups:
    def __init__(self, store: ChunkStore, patience: Patience) -> None:
        self._store, self._patience = store, patience
        self._pending: dict[SequenceState, _Asked] = {}

    def is_over(self, sequence: SequenceState, root: bytes, moved: bool) -> bool:
        """Start a sequence's lookup if it has had none, and say whether every tier has answered or is too late."""
        if sequence not in self._pending:
            self._pending[sequence] = self._start(sequence, root, moved)
        answers, started, seconds = self._pending[sequence]
        late = [tier for tier, answer in answers.items() if not answer.done()]
        if late and time.monotonic() < started + seconds:
            return False
        for tier in late:
            self._patience.gave_up(tier, seconds)
        self.forget(sequence)
        return True

    def forget(self, sequence: SequenceState) -> None:
        self._pending.pop(sequence, None)

    def _start(self, sequence: SequenceState, root: bytes, moved: bool) -> _Asked:
        unknown, answers = len(sequence.tokens) - self._store.index.match(root, sequence.tokens)[1], {}
        for tier in self._store.storage_tiers:
            if unknown >= FEWEST_TOKENS and self._patience.is_worth_asking(tier.name, unknown):
                answers[tier.name] = tier.discover(root, sequence.tokens, moved)
        return _Asked(answers, time.monotonic(), self._patience.allowance(unknown))
