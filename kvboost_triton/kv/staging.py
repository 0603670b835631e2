"""Two device buffers through which all KV passes to and from the host, and the waits that keep them safe."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from kvboost_triton import device as devices

BUFFER_BYTES = 32 << 20


class Staging:
    """Hands out the two buffers in turn: while one is copied, the kernels work on the other."""

    def __init__(self, device: torch.device, least_bytes: int) -> None:
        self.streams = devices.Streams(device)
        size = max(BUFFER_BYTES, least_bytes)
        with torch.inference_mode(False):
            buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(2)]
        for buffer in buffers:
            self.streams.share(buffer)
        # Each with the event after which it is free.
        self._ring = deque((buffer, self.streams.computed()) for buffer in buffers)

    def inward(self, views: Iterable[Tensor], unit: int, multiple: int = 1) -> Iterator[tuple[Tensor, slice]]:
        """Yields a buffer that holds the next bytes of `views`, and which units those are. Use it before the next."""
        for pieces, units in self._loads(views, unit, multiple):
            buffer, free = self._ring[0]
            try:
                self.streams.copies_wait(free)
                for view, staged in _paired(pieces, buffer):
                    self.streams.copy(staged, view)
                self.streams.compute_waits(self.streams.copied())
                yield buffer, units
            finally:
                self._turn(self.streams.computed())

    def outward(self, views: Iterable[Tensor], unit: int, multiple: int = 1) -> Iterator[tuple[Tensor, slice]]:
        """Yields a buffer to fill with the next bytes of `views`, and which units those are."""
        for pieces, units in self._loads(views, unit, multiple):
            buffer, free = self._ring[0]
            self.streams.compute_waits(free)
            try:
                yield buffer, units
            finally:
                self.streams.copies_wait(self.streams.computed())
            for view, staged in _paired(pieces, buffer):
                self.streams.copy(view, staged)
            self._turn(self.streams.copied())

    def close(self) -> None:
        self._ring.clear()

    def _turn(self, free: devices.Event) -> None:
        self._ring.append((self._ring.popleft()[0], free))

    def _loads(self, views: Iterable[Tensor], unit: int, multiple: int) -> Iterator[tuple[list[Tensor], slice]]:
        """Cut the views into as many whole units at a time as a buffer holds, in a multiple of `multiple`."""
        capacity = len(self._ring[0][0]) // (unit * multiple) * unit * multiple
        pieces = list[Tensor]()
        filled = 0
        done = 0
        for view in views:
            while len(view):
                pieces.append(view[: capacity - filled])
                view = view[capacity - filled :]
                filled = filled + len(pieces[-1])
                if filled == capacity:
                    yield pieces, slice(done, done := done + filled // unit)
                    pieces = []
                    filled = 0
        if pieces:
            yield pieces, slice(done, done + filled // unit)


def _paired(pieces: list[Tensor], buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    sizes = [len(piece) for piece in pieces]
    return zip(pieces, buffer[: sum(sizes)].split(sizes), strict=True)
