"""Notices what a caller does to the weights that it shares with an engine."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch import Tensor, nn

_version = operator.attrgetter("_version")


class SharedWeights:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._counted = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and not tensor.is_inference()]
        self._writes, self._addresses = sum(map(_version, self._counted)), list(map(Tensor.data_ptr, tensors))

    def were_written(self) -> bool:
        """Whether one has been changed in place since the last time that this was asked."""
        before, self._writes = self._writes, sum(map(_version, self._counted))
        return before != self._writes

    def were_moved(self) -> bool:
        """Whether one has been given other memory, through its `.data`, since the last time that this was asked."""
        before, self._addresses = self._addresses, list(map(Tensor.data_ptr, self._tensors))
        return before != self._addresses
