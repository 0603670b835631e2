"""Which page has which frame, where the layers with a window are kept apart. See `split.py`."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from kvboost_triton.batch import Ints
from kvboost_triton.kv.window_pages import WindowLayout


class Frames:
    """A frame is in use while a request's window holds its page, idle while only a chunk has it, or else free."""

    def __init__(self, split: WindowLayout, window_page_of: Ints) -> None:
        self.split, self.of = split, window_page_of  # by page; negative where it has none. The pool reads this
        self.holders = np.zeros(split.pages, dtype=np.int32)
        self._free = list(range(split.frames))  # a heap
        # The pages of idle frames, each in the order of eviction. A request is likely to resume after those kept.
        self.passed: OrderedDict[int, None] = OrderedDict()
        self.kept: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def idle(self) -> int:
        return len(self.passed) + len(self.kept)

    @property
    def available(self) -> int:
        return self.free + self.idle

    def is_idle(self, page: int) -> bool:
        return page in self.passed or page in self.kept

    def hold(self, pages: Iterable[int]) -> None:
        """Hold each page's frame. One that has none gets a free one, and its holder must write all that is read."""
        for page in pages:
            if self.of[page] < 0:
                self.of[page] = heapq.heappop(self._free)
            self._unlist(page)
            self.holders[page] += 1

    def release(self, page: int, keep: bool) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            (self.kept if keep else self.passed)[page] = None

    def keep(self, pages: Iterable[int]) -> None:
        """Make these the last idle frames to go."""
        for page in filter(self.is_idle, pages):
            self._unlist(page)
            self.kept[page] = None

    def drop(self, pages: Iterable[int]) -> None:
        """Free those of these pages' frames that are idle."""
        for page in filter(self.is_idle, pages):
            self._unlist(page)
            heapq.heappush(self._free, int(self.of[page]))
            self.of[page] = -1

    def victims(self, count: int) -> list[int]:
        return list(itertools.islice(itertools.chain(self.passed, self.kept), max(count, 0)))

    def _unlist(self, page: int) -> None:
        self.passed.pop(page, None)
        self.kept.pop(page, None)
