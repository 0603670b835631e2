"""Pinned host memory, handed out to the byte."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kvboost_triton import device as devices

SLAB_BYTES = 64 << 20


class Run(NamedTuple):
    slab: int
    start: int
    stop: int


class Arena:
    """Takes memory a slab at a time. An allocation may come in several runs, so no gap is ever wasted."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.used = 0
        self._device = device
        self._slabs: list[Tensor] = []
        # The free runs, by their starts and by their ends.
        self._from: dict[tuple[int, int], Run] = {}
        self._until: dict[tuple[int, int], Run] = {}

    def allocate(self, size: int) -> list[Run]:
        """Take so many bytes, which the caller has made sure are free."""
        while (taken := sum(map(len, self._slabs))) < self.used + size:
            self._slabs.append(devices.pinned(min(SLAB_BYTES, self.capacity - taken), self._device))
            self._add(Run(len(self._slabs) - 1, 0, len(self._slabs[-1])))
        self.used += size
        runs = []
        while size:
            free = self._take(next(reversed(self._from.values())))
            runs.append(free._replace(stop=min(free.stop, free.start + size)))
            size -= runs[-1].stop - free.start
            if runs[-1].stop < free.stop:
                self._add(free._replace(start=runs[-1].stop))
        return runs

    def free(self, runs: list[Run]) -> None:
        for slab, start, stop in runs:
            self.used -= stop - start
            if before := self._until.get((slab, start)):
                start = self._take(before).start
            if after := self._from.get((slab, stop)):
                stop = self._take(after).stop
            self._add(Run(slab, start, stop))

    def views(self, runs: list[Run]) -> list[Tensor]:
        return [self._slabs[slab][start:stop] for slab, start, stop in runs]

    def close(self) -> None:
        self._slabs.clear()

    def _add(self, run: Run) -> None:
        self._from[run.slab, run.start] = self._until[run.slab, run.stop] = run

    def _take(self, run: Run) -> Run:
        del self._until[run.slab, run.stop]
        return self._from.pop((run.slab, run.start))
