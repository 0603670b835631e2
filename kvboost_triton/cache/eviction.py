"""The order in which chunks leave a tier."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator

from kvboost_triton.cache.chunk import Chunk

MAX_CREDIT = 8  # a chunk that has gone out of use outlives at most this many turnovers of the tier
NORM_WEIGHT = 16  # keys of twice the usual norm count as so many uses of the tier younger


_Rank = tuple[int, float]  # a priority and a time


class EvictionOrder:
    """Ranks a tier's chunks for eviction: least frequently used first, with ageing.

    A chunk's priority is its number of uses plus the priority of the last chunk evicted before its
    latest use. Ties go by age, which the norm of the chunk's keys shifts a little. Only chunks with
    no child in the tier are offered, since a chunk is of no use without its parent, and the
    `spared` latest chunks are offered last. Superseded snapshots go first.
    """

    def __init__(self, spared: int) -> None:
        self._spared = spared
        self._ranks: OrderedDict[Chunk, _Rank] = OrderedDict()  # the latest used is last
        self._children: Counter[Chunk | None] = Counter()
        self._leaves: list[tuple[_Rank, int, Chunk]] = []  # a heap, whose stale entries are skipped
        self._clock = itertools.count()
        self._entries = itertools.count()
        self._floor = 0
        self._usual_norm = 0.0

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._ranks)

    def use(self, chunk: Chunk) -> None:
        """Rank a chunk as just used. It joins the tier if it is new."""
        if self._ranks.pop(chunk, None) is None:
            self._children[chunk.parent] += 1
        time: float = next(self._clock)
        if chunk.key_norm:
            self._usual_norm += (chunk.key_norm - self._usual_norm) / (32 if self._usual_norm else 1)
            time += NORM_WEIGHT * min(chunk.key_norm / self._usual_norm - 1, 1)
        self._ranks[chunk] = -1 if chunk.is_superseded else self._floor + min(chunk.uses, MAX_CREDIT), time
        if chunk not in self._children:
            self._offer(chunk)

    def forget(self, chunk: Chunk) -> None:
        del self._ranks[chunk]
        self._children[chunk.parent] -= 1
        if not self._children[chunk.parent]:
            del self._children[chunk.parent]
            if chunk.parent and chunk.parent in self._ranks:
                self._offer(chunk.parent)

    def victim(self, worthwhile: Callable[[Chunk], bool]) -> Chunk:
        """The leaf to evict, of which there must be one. Those not `worthwhile` come last of all."""
        latest = set(itertools.islice(reversed(self._ranks), self._spared))
        passed: list[tuple[int, tuple[_Rank, int, Chunk]]] = []
        while self._leaves and not (passed and passed[-1][0] == 0):
            entry = rank, _, chunk = heapq.heappop(self._leaves)
            if self._ranks.get(chunk) is rank and chunk not in self._children:
                passed.append((2 if not worthwhile(chunk) else 1 if chunk in latest and rank[0] >= 0 else 0, entry))
        rank, _, chunk = min(passed)[1]
        for _, entry in passed:
            heapq.heappush(self._leaves, entry)
        self._floor = max(self._floor, min(entry[0][0] for _, entry in passed))
        return chunk

    def _offer(self, chunk: Chunk) -> None:
        heapq.heappush(self._leaves, (self._ranks[chunk], next(self._entries), chunk))
        if len(self._leaves) > 2 * len(self._ranks) + 64:
            leaves = (item for item in self._ranks.items() if item[0] not in self._children)
            self._leaves = [(rank, next(self._entries), leaf) for leaf, rank in leaves]
            heapq.heapify(self._leaves)
