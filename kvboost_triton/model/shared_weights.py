"""Notices, while an engine works, what its caller does to the weights that the two share."""

from __future__ import annotations

import operator
import threading
import time
from collections.abc import Sequence

from torch import Tensor, nn

from kvboost_triton.backend.registry import Ops
from kvboost_triton.layers.parts import plain_tensors
from kvboost_triton.model.checksums import checksums

_version = operator.attrgetter("_version")
CHECKS_APART = 10  # the guard's checks start this many durations apart, so they take a tenth of the time at most


class SharedWeights:
    """Checks the weights cheaply enough for every step. It misses a fused optimiser, and a write through `.data`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._counted = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and not tensor.is_inference()]
        self._writes = sum(map(_version, self._counted))
        self._addresses = list(map(Tensor.data_ptr, tensors))

    def were_written(self) -> bool:
        """Return whether a weight has been changed in place since the last call."""
        before = self._writes
        self._writes = sum(map(_version, self._counted))
        return before != self._writes

    def were_moved(self) -> bool:
        """Return whether a weight has been given other memory, through its `.data`, since the last call."""
        before = self._addresses
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        return before != self._addresses


class IdentityGuard:
    """Tells the storage tiers whether the shared weights are still those that the model's identity was made from.

    A request can outlast the check at its start, so KV is stored only after a check that began once it was computed.
    """

    def __init__(self, tensors: Sequence[Tensor], ops: Ops) -> None:
        self._tensors = tensors
        self._ops = ops
        self._expected = self._checksums()
        self._lock = threading.Lock()
        self._last_start = 0.0
        self._next_start = 0.0
        self.has_failed = False

    def held_until(self, moment: float) -> bool:
        """Return whether the weights were unchanged at a check after `moment`. It may wait for that check."""
        with self._lock:
            if self._tensors and not self.has_failed and self._last_start <= moment:
                time.sleep(max(0, self._next_start - time.monotonic()))
                started = time.monotonic()
                self.has_failed = self._checksums() != self._expected
                self._last_start = started
                self._next_start = started + CHECKS_APART * (time.monotonic() - started)
            return not self.has_failed

    def close(self) -> None:
        """Let go of the weights. Nothing is vouched for from now on."""
        self.has_failed = True
        self._tensors = ()

    def _checksums(self) -> list[int]:
        # A detached tensor keeps its memory, even if the caller moves the model meanwhile.
        return checksums([plain.detach() for tensor in self._tensors for plain in plain_tensors(tensor)], self._ops)
