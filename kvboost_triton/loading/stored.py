"""A tensor as a file has it. Each format only says how to get its codes, scales and zeros."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvboost_triton.quantised import Encoding, Quantised, decode, middle


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[slice, torch.device], Tensor | Codes]  # some of its rows
    layout: str | None = None  # None for plain floats
    group: int = 0  # the last may be shorter
    zeros: str | None = None
    order: Tensor | None = None  # stored input i is the model's input `order[i]`
    note: str | None = None  # why it is read as floats, though it is quantised

    @property
    def encoding(self) -> Encoding | None:
        """Groups that do not divide the inputs are split into some that do."""
        if not self.layout:
            return None
        inputs = self.shape[-1]
        return Encoding(self.layout, math.gcd(self.group, inputs) if self.group < inputs else None, self.zeros)

    def rows(self, start: int, stop: int) -> Stored:
        return self._replace(
            shape=(stop - start, *self.shape[1:]),
            read=lambda rows, device: self.read(slice(start + rows.start, start + rows.stop), device),
        )

    def equals(self, other: Stored) -> bool:
        """Whether both are the same plain floats."""
        if self.layout or other.layout or self.shape != other.shape:
            return False
        first, second = (one.read(slice(0, self.shape[0]), torch.device("cpu")) for one in (self, other))
        return torch.equal(first, second)  # type: ignore[arg-type]


class Codes(NamedTuple):
    """Some rows of a quantised matrix. They mean what those of a `Quantised` do."""

    codes: Tensor  # [rows, inputs] uint8
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # [rows, groups]

    def _regrouped(self, stored: Stored) -> tuple[str, Tensor, Tensor | None]:
        encoding, inputs = stored.encoding, stored.shape[-1]
        assert encoding
        times, count = stored.group // (encoding.group or stored.group), inputs // (encoding.group or inputs)
        zeros = None if self.zeros is None else self.zeros.repeat_interleave(times, 1)[:, :count]
        return encoding.layout, self.scales.float().repeat_interleave(times, 1)[:, :count], zeros

    def packed(self, stored: Stored) -> Quantised:
        layout, scales, zeros = self._regrouped(stored)
        return Quantised.pack(layout, self.codes, scales.T, None if zeros is None else zeros.T)

    def unpacked(self, stored: Stored) -> Tensor:
        """In fp32, and with the inputs in the model's order."""
        layout, scales, zeros = self._regrouped(stored)
        values, scales = decode(layout, self.codes).unflatten(1, (scales.shape[1], -1)), scales[..., None]
        if zeros is not None and zeros.is_floating_point():
            weights = (values * scales - zeros[..., None]).flatten(1)
        else:
            weights = ((values - (middle(layout) if zeros is None else zeros[..., None])) * scales).flatten(1)
        return weights if stored.order is None else weights[:, stored.order.argsort().to(weights.device)]
