"""How long a sequence waits for a storage tier: for about as long as computing its text would take."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from concurrent.futures import Future
from typing import Any

from kvboost_triton.complaints import Complaints

PROMPT_SECONDS = 0.01  # a tier that should answer so soon is always asked
LEAST_SECONDS = 0.1  # and one that is asked gets at least so long
MEMORY_SECONDS = 30  # after which a tier that was slow gets another try
LARGE_BYTES = 4 << 20  # a read of so many shows a tier's rate, and a smaller one its latency
DECAY = 0.9  # of the weight of earlier steps, at each step


class _Timings:
    """The latest few measurements of one thing. Any thread may add one."""

    def __init__(self) -> None:
        self._latest: deque[tuple[float, float]] = deque(maxlen=3)

    def add(self, value: float) -> None:
        self._latest.append((time.monotonic(), value))

    def best(self) -> float:
        """The lowest that is recent, or 0: a single bad one may be chance."""
        recent = [value for when, value in self._latest.copy() if when > time.monotonic() - MEMORY_SECONDS]
        return min(recent) if len(recent) > 1 else 0.0


class Patience:
    """Times prefills and the tiers' answers, and compares the two."""

    def __init__(self) -> None:
        self.prompt_seconds, self.least_seconds = PROMPT_SECONDS, LEAST_SECONDS
        self._seconds, self._rows = 0.01, 1.0  # until there has been a prefill, one is taken to be slow
        self._latency: defaultdict[str, _Timings] = defaultdict(_Timings)  # by tier
        self._byte_seconds: defaultdict[str, _Timings] = defaultdict(_Timings)
        self._complain = Complaints()

    def note_prefill(self, rows: int, seconds: float) -> None:
        self._seconds, self._rows = DECAY * self._seconds + seconds, DECAY * self._rows + rows

    def allowance(self, tokens: int) -> float:
        """The seconds for which to wait for so many tokens."""
        return max(self.least_seconds, tokens * self._seconds / self._rows)

    def is_worth_asking(self, tier: str, tokens: int, size: int = 0) -> bool:
        """Whether a tier should bring so many bytes sooner than so many tokens are computed."""
        expected = self._latency[tier].best() + size * self._byte_seconds[tier].best()
        if expected <= max(self.prompt_seconds, tokens * self._seconds / self._rows):
            return True
        if expected >= self.least_seconds:
            self._note_slow(tier)
        return False

    def time(self, tier: str, answer: Future[Any], size: int = 0) -> None:
        """Measure how long an answer that has just been asked for takes."""
        started, timings = time.monotonic(), (self._byte_seconds if size >= LARGE_BYTES else self._latency)[tier]
        units = size if size >= LARGE_BYTES else 1

        def note(answer: Future[Any]) -> None:
            if not answer.cancelled():
                timings.add((time.monotonic() - started) / units)

        if not answer.done():
            answer.add_done_callback(note)

    def gave_up(self, tier: str, seconds: float) -> None:
        """Record an answer that has not come in so many seconds."""
        self._latency[tier].add(seconds)
        self._note_slow(tier)

    def _note_slow(self, tier: str) -> None:
        self._complain(tier, f"the {tier} cache has been slower than computing, so some text is computed instead")
