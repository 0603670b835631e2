"""The order in which chunks leave the pool."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kvboost_triton.cache.chunk import Chunk

MAX_CREDIT = 8  # a chunk that has gone out of use outlives at most this many turnovers of the cache


class _Rank(NamedTuple):
    priority: int
    time: int
    uses: int


class EvictionOrder:
    """Least frequently used, with ageing.

    A chunk's priority is its number of uses plus the priority of the last chunk evicted before its
    latest use; ties go by age. Only leaves are offered, since a chunk is of no use without its
    parent, and the `spared` latest chunks are offered last.
    """

    def __init__(self, spared: int) -> None:
        self._spared = spared
        self._ranks: OrderedDict[Chunk, _Rank] = OrderedDict()  # the latest used is last
        self._leaves: list[tuple[_Rank, int, Chunk]] = []  # a heap, whose stale entries are skipped
        self._clock = itertools.count()
        self._floor = 0

    def use(self, chunks: Iterable[Chunk], like: Chunk | None = None) -> None:
        """Count a use of each. A chunk that takes over from another starts with that one's uses."""
        for chunk in chunks:
            earlier = self._ranks.pop(chunk, None)
            uses = min(earlier.uses + 1, MAX_CREDIT) if earlier else self._ranks[like].uses if like else 1
            self._ranks[chunk] = _Rank(self._floor + uses, next(self._clock), uses)
            self._offer(chunk)

    def forget(self, chunk: Chunk) -> None:
        """Call this once the chunk has left its parent, which may now be a leaf."""
        del self._ranks[chunk]
        if chunk.parent and chunk.parent in self._ranks:
            self._offer(chunk.parent)

    def victim(self, worthwhile: Callable[[Chunk], bool]) -> Chunk:
        """The leaf to evict, of which there must be one. Those not `worthwhile` come last of all."""
        latest = set(itertools.islice(reversed(self._ranks), self._spared))
        passed: list[tuple[int, tuple[_Rank, int, Chunk]]] = []
        while self._leaves and not (passed and passed[-1][0] == 0):
            entry = rank, _, chunk = heapq.heappop(self._leaves)
            if self._ranks.get(chunk) is rank and not chunk.children:
                passed.append((2 if not worthwhile(chunk) else int(chunk in latest), entry))
        rank, _, chunk = min(passed)[1]
        for _, entry in passed:
            heapq.heappush(self._leaves, entry)
        self._floor = max(self._floor, min(entry[0].priority for _, entry in passed))
        return chunk

    def _offer(self, chunk: Chunk) -> None:
        if chunk.children:
            return
        heapq.heappush(self._leaves, (self._ranks[chunk], next(self._clock), chunk))
        if len(self._leaves) > 2 * len(self._ranks) + 64:
            self._leaves = [(rank, next(self._clock), leaf) for leaf, rank in self._ranks.items() if not leaf.children]
            heapq.heapify(self._leaves)
