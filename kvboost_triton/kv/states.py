"""The slots that hold recurrent states on the device: two for each seat, and some spare ones."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kvboost_triton.kv.spec import ModelSpec

SPARE_SLOTS = 2  # for the snapshots that a step takes on its way


def slot_count(max_states: int, scratch_slots: int = SPARE_SLOTS) -> int:
    return 2 * max_states + scratch_slots


class StatePool:
    """A slot holds all layers' states end to end, padded to so many `rows` of KV, so that pages can hold it."""

    def __init__(self, spec: ModelSpec, row_bytes: int) -> None:
        self._spec = spec
        self.rows = -(-spec.state_bytes // row_bytes)
        self._size = self.rows * row_bytes
        self.resize(0, 0)

    def resize(self, max_states: int, scratch_slots: int = SPARE_SLOTS) -> None:
        self.max_states = max_states
        self.scratch_slots = range(2 * max_states, slot_count(max_states, scratch_slots))
        sizes = [math.prod(shape.state) for shape in self._spec.states]
        with torch.inference_mode(False):
            self._slots = torch.empty((self.scratch_slots.stop, -(-self._size // 512) * 128), device=self._spec.device)
            *states, padding = self._slots.split([*sizes, self._slots.shape[1] - sum(sizes)], dim=1)
            padding.zero_()
            self.layers = [
                part.unflatten(1, shape.state) for part, shape in zip(states, self._spec.states, strict=True)
            ]

    def bytes_of(self, slot: int) -> Tensor:
        return self._slots[slot].view(torch.uint8)[: self._size]
