"""How long a sequence waits for a storage tier: for about as long as computing its text would take."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from typing import Any

from kvboost_triton.cache.tier import Job
from kvboost_triton.log import WarnOnce

PROMPT_SECONDS = 0.01  # a tier that should answer so soon is always asked
LEAST_SECONDS = 0.1  # and one that is asked gets at least so long
MEMORY_SECONDS = 30  # after which a tier that was slow gets another try
LARGE_BYTES = 4 << 20  # a read of so many shows a tier's rate, and a smaller one its latency
DECAY = 0.9  # of the weight of earlier steps, at each step


class _Timings:
    """The latest few measurements of one thing."""

    def __init__(self) -> None:
        self._latest: deque[tuple[float, float]] = deque(maxlen=3)

    def add(self, value: float) -> None:
        self._latest.append((time.monotonic(), value))

    def best(self) -> float:
        """The lowest that is recent, or 0: a single bad one may be chance."""
        recent = [value for when, value in self._latest if when > time.monotonic() - MEMORY_SECONDS]
        return min(recent) if len(recent) > 1 else 0.0


class TierDeadline:
    """Times prefills and the tiers' answers, and compares the two."""

    def __init__(self) -> None:
        self.prompt_seconds = PROMPT_SECONDS
        self.least_seconds = LEAST_SECONDS
        self._seconds, self._rows = 0.01, 1.0  # until there has been a prefill, one is taken to be slow
        self._lookups: defaultdict[str, _Timings] = defaultdict(_Timings)  # by tier
        self._latency: defaultdict[str, _Timings] = defaultdict(_Timings)
        self._byte_seconds: defaultdict[str, _Timings] = defaultdict(_Timings)
        self._warn_once = WarnOnce()

    def note_prefill(self, rows: int, seconds: float) -> None:
        self._seconds = DECAY * self._seconds + seconds
        self._rows = DECAY * self._rows + rows

    def allowance(self, tokens: int) -> float:
        """The seconds for which to wait for so many tokens."""
        return max(self.least_seconds, tokens * self._seconds / self._rows)

    def is_worth_looking_in(self, tier: str, tokens: int) -> bool:
        """Whether a lookup and a small read should take less time than computing so many tokens."""
        return self._is_sooner(tier, self._lookups[tier].best() + self._latency[tier].best(), tokens)

    def is_worth_reading(self, tier: str, tokens: int, size: int) -> bool:
        """Whether a tier should bring so many bytes sooner than so many tokens are computed."""
        return self._is_sooner(tier, self._latency[tier].best() + size * self._byte_seconds[tier].best(), tokens)

    def note_lookup(self, tier: str, job: Job[None]) -> None:
        """Record a lookup that has ended, or is being given up."""
        self._note(tier, self._lookups[tier], job)

    def note_read(self, tier: str, job: Job[Any], size: int) -> None:
        """Record a read that has ended, or is being given up."""
        if size >= LARGE_BYTES:
            self._note(tier, self._byte_seconds[tier], job, size)
        else:
            self._note(tier, self._latency[tier], job)

    def _note(self, tier: str, timings: _Timings, job: Job[Any], units: int = 1) -> None:
        if seconds := job.seconds():  # or the tier had it at hand
            timings.add(seconds / units)
        if not job.done():
            self._note_slow(tier)

    def _is_sooner(self, tier: str, expected: float, tokens: int) -> bool:
        if expected <= max(self.prompt_seconds, tokens * self._seconds / self._rows):
            return True
        if expected >= self.least_seconds:
            self._note_slow(tier)
        return False

    def _note_slow(self, tier: str) -> None:
        self._warn_once(tier, f"the {tier} cache has been slower than computing, so some text is computed instead")
