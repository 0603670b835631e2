"""Asks the storage tiers about each sequence, once, while the others go on."""

from __future__ import annotations

from typing import NamedTuple

from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.cache.tier import Job
from kvboost_triton.reuse.patience import TierDeadline
from kvboost_triton.reuse.sequence import SequenceState

FEWEST_TOKENS = 16  # that must be unknown for a lookup to be made


class _Asked(NamedTuple):
    jobs: dict[str, Job[None]]  # by tier, until each has ended or is given up
    tokens: int  # that they may bring


class TierLookups:
    def __init__(self, store: ChunkStore, patience: TierDeadline) -> None:
        self._store = store
        self._patience = patience
        self._pending: dict[SequenceState, _Asked] = {}

    def is_over(self, sequence: SequenceState, root: bytes, moved: bool) -> bool:
        """Start a sequence's lookup if it has had none, and say whether every tier has answered or is too late."""
        if sequence not in self._pending:
            self._pending[sequence] = self._start(sequence, root, moved)
        (jobs, tokens) = self._pending[sequence]
        patience = self._patience
        for tier, job in list(jobs.items()):
            if job.done() or job.seconds() > patience.allowance(tokens):
                patience.note_lookup(tier, job)
            elif patience.is_worth_looking_in(tier, tokens):  # the lookups ahead of it may show that it is not
                continue
            jobs.pop(tier).cancel()
        if not jobs:
            self.forget(sequence)
        return not jobs

    def forget(self, sequence: SequenceState) -> None:
        if asked := self._pending.pop(sequence, None):
            for job in asked.jobs.values():
                job.cancel()

    def _start(self, sequence: SequenceState, root: bytes, moved: bool) -> _Asked:
        known = self._store.index.known_length(root, sequence.keys, self._store.carrier.layout.state_rows > 0)[1]
        unknown = len(sequence.tokens) - known
        jobs = {}
        for tier in self._store.storage_tiers:
            if unknown >= FEWEST_TOKENS and self._patience.is_worth_looking_in(tier.name, unknown):
                jobs[tier.name] = tier.discover(root, sequence.keys, moved)
        return _Asked(jobs, unknown)
