"""Passes all KV between the device and the host through two buffers, with the waits that keep the streams in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from kvboost_triton import device as devices

BUFFER_BYTES = 32 << 20


class Staging:
    """Hands out the two buffers in turn: while one is copied, the kernels work on the other."""

    def __init__(self, device: torch.device, min_bytes: int) -> None:
        self.streams = devices.Streams(device)
        size = max(BUFFER_BYTES, min_bytes)
        with torch.inference_mode(False):
            buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(2)]
        for buffer in buffers:
            self.streams.share(buffer)
        # Each buffer is paired with the event after which it is free.
        self._ring = deque((buffer, self.streams.computed()) for buffer in buffers)

    def inward(self, views: Iterable[Tensor], unit: int, multiple: int = 1) -> Iterator[tuple[Tensor, slice]]:
        """Yield buffers that hold the next bytes of `views`, each with which units those are.

        A unit is `unit` bytes. Launch the kernels that read a buffer before asking for the next one.
        """
        for pieces, units in self._split(views, unit, multiple):
            buffer, free = self._ring[0]
            try:
                self.streams.copies_wait(free)
                for view, staged in _paired(pieces, buffer):
                    self.streams.copy(staged, view)
                self.streams.compute_waits(self.streams.copied())
                yield buffer, units
            finally:
                self._rotate(self.streams.computed())

    def outward(self, views: Iterable[Tensor], unit: int, multiple: int = 1) -> Iterator[tuple[Tensor, slice]]:
        """Yield buffers to fill with the next bytes of `views`, each with which units those are."""
        for pieces, units in self._split(views, unit, multiple):
            buffer, free = self._ring[0]
            self.streams.compute_waits(free)
            try:
                yield buffer, units
            finally:
                self.streams.copies_wait(self.streams.computed())
            for view, staged in _paired(pieces, buffer):
                self.streams.copy(view, staged)
            self._rotate(self.streams.copied())

    def close(self) -> None:
        self._ring.clear()

    def _rotate(self, free: devices.Event) -> None:
        """Put the buffer that was just used at the back, to be used again after the event `free`."""
        self._ring.append((self._ring.popleft()[0], free))

    def _split(self, views: Iterable[Tensor], unit: int, multiple: int) -> Iterator[tuple[list[Tensor], slice]]:
        """Cut the views into as many whole units at a time as a buffer holds, in a multiple of `multiple`."""
        capacity = len(self._ring[0][0]) // (unit * multiple) * unit * multiple
        pieces: list[Tensor] = []
        filled = 0
        done = 0
        for view in views:
            while len(view):
                pieces.append(view[: capacity - filled])
                view = view[capacity - filled :]
                filled += len(pieces[-1])
                if filled == capacity:
                    yield pieces, slice(done, done + filled // unit)
                    done += filled // unit
                    pieces = []
                    filled = 0
        if pieces:
            yield pieces, slice(done, done + filled // unit)


def _paired(pieces: list[Tensor], buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each piece with its part of the buffer."""
    sizes = [len(piece) for piece in pieces]
    return zip(pieces, buffer[: sum(sizes)].split(sizes), strict=True)
