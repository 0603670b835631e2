"""The slots that hold recurrent states on the device: two for each seat, and some spare ones."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kvboost_triton.kv.spec import ModelSpec

SPARE_SLOTS = 2  # for the snapshots that a step takes on its way


def slot_count(seats: int, spares: int = SPARE_SLOTS) -> int:
    return 2 * seats + spares


class StatePool:
    """A slot holds all layers' states end to end, padded to so many `rows` of KV, so that pages can hold it."""

    def __init__(self, spec: ModelSpec, row_bytes: int) -> None:
        self._spec = spec
        self.rows = -(-spec.state_bytes // row_bytes)
        self._size = self.rows * row_bytes
        self.resize(0, 0)

    def resize(self, seats: int, spares: int = SPARE_SLOTS) -> None:
        self.seats = seats
        self.spares = range(2 * seats, slot_count(seats, spares))
        sizes = [math.prod(shape.state) for shape in self._spec.states]
        with torch.inference_mode(False):
            self._slots = torch.empty((self.spares.stop, -(-self._size // 512) * 128), device=self._spec.device)
            *states, padding = self._slots.split([*sizes, self._slots.shape[1] - sum(sizes)], dim=1)
            padding.zero_()
            self.layers = [
                part.unflatten(1, shape.state) for part, shape in zip(states, self._spec.states, strict=True)
            ]

    def bytes_of(self, slot: int) -> Tensor:
        return self._slots[slot].view(torch.uint8)[: self._size]
