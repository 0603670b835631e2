"""Who holds each page of the pool. The pages' contents live on the device, and are not known here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


class PageAllocator:
    """Counts each page's holders. It is in use while a request holds it, idle while only chunks do, or else free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.requests = np.zeros(size, dtype=np.int32)
        self.chunks = np.zeros(size, dtype=np.int32)
        self.free = size
        self.idle = 0
        self._lowest_free = 0  # no page below this one is free

    @property
    def available(self) -> int:
        """The pages that a request could have, after eviction."""
        return self.free + self.idle

    def allocate(self, count: int) -> list[int]:
        """Give a request the lowest free pages. They tend to be neighbours, and untouched memory stays untouched."""
        if count > self.free:
            raise RuntimeError(f"{count} pages were asked for, and {self.free} are free")
        pages: list[int] = []
        while len(pages) < count:
            start = self._lowest_free
            window = slice(start, start + max(count, 1024))
            found = np.flatnonzero((self.requests[window] | self.chunks[window]) == 0)[: count - len(pages)] + start
            pages += found.tolist()
            self._lowest_free = pages[-1] + 1 if len(pages) == count else window.stop
        self.hold(pages)
        return pages

    def hold(self, pages: Sequence[int]) -> None:
        self._count(self.requests, pages, 1)

    def release(self, pages: Sequence[int]) -> None:
        self._count(self.requests, pages, -1)

    def hold_for_chunk(self, pages: Sequence[int]) -> None:
        self._count(self.chunks, pages, 1)

    def release_for_chunk(self, pages: Sequence[int]) -> None:
        self._count(self.chunks, pages, -1)

    def unused(self, pages: Sequence[int]) -> int:
        """How many of these pages no request holds."""
        return len(pages) - int(np.count_nonzero(self.requests[np.array(pages, dtype=np.intp)]))

    def _count(self, holders: np.ndarray, pages: Sequence[int], change: int) -> None:
        """Add or remove one holder of each of these distinct pages."""
        if not len(pages):
            return
        index = np.array(pages, dtype=np.intp)
        free_before, idle_before = self._states(index)
        holders[index] += change
        free, idle = self._states(index)
        self.free += len(free) - len(free_before)
        self.idle += idle - idle_before
        if len(free):
            self._lowest_free = min(self._lowest_free, int(free.min()))

    def _states(self, index: np.ndarray) -> tuple[np.ndarray, int]:
        unused = index[self.requests[index] == 0]
        free = unused[self.chunks[unused] == 0]
        return free, len(unused) - len(free)
