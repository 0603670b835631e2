"""Describes a tensor in a file, whatever its format. A format only says how to get its codes, scales and zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvboost_triton.quantised import BITS, Encoding, Quantised, decode, middle


class StoredTensor(NamedTuple):
    """Describes a tensor in a file, and reads its rows on demand."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[slice, torch.device], Tensor | Codes]  # some of its rows
    layout: str | None = None  # None for plain floats
    group: int = 0  # the last may be shorter
    zeros: str | None = None  # as in `Encoding`
    order: Tensor | None = None  # stored input i is the model's input `order[i]`
    fp32_scales: bool = False

    @property
    def encoding(self) -> Encoding | None:
        """How the kernels would hold it, or None for floats. Groups that do not divide the inputs are split up."""
        if not self.layout:
            return None
        inputs = self.shape[-1]
        group = math.gcd(self.group, inputs) if self.group < inputs else None
        return Encoding(self.layout, group, self.zeros, self.fp32_scales)

    def rows(self, start: int, stop: int) -> StoredTensor:
        return self._replace(
            shape=(stop - start, *self.shape[1:]),
            read=lambda rows, device: self.read(slice(start + rows.start, start + rows.stop), device),
        )

    def equals(self, other: StoredTensor) -> bool:
        """Return whether both are the same unquantised tensor."""
        if self.layout or other.layout or self.shape != other.shape:
            return False
        first, second = (stored.read(slice(0, self.shape[0]), torch.device("cpu")) for stored in (self, other))
        return torch.equal(first, second)  # type: ignore[arg-type]


def common_encoding(encodings: Sequence[Encoding]) -> Encoding:
    """Return an integer encoding that holds, without loss, the weights of several of GGUF's block types."""
    layouts = [encoding.layout if encoding.layout.startswith("int") else "int8" for encoding in encodings]
    return Encoding(
        layout=max(layouts, key=lambda layout: sum(BITS[layout])),
        group=math.gcd(*(encoding.group or 0 for encoding in encodings)) or None,
        zeros="offsets" if any(encoding.zeros for encoding in encodings) else None,
        fp32_scales=any(encoding.fp32_scales for encoding in encodings),
    )


class Codes(NamedTuple):
    """Holds some rows of a quantised matrix. The fields mean what those of a `Quantised` do."""

    codes: Tensor  # [rows, inputs] uint8
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # [rows, groups]

    def _regrouped(self, stored: StoredTensor) -> tuple[str, Tensor, Tensor | None]:
        """Return the layout, and the scales and zeros repeated for the groups of `stored.encoding`."""
        encoding = stored.encoding
        inputs = stored.shape[-1]
        assert encoding
        repeats = stored.group // (encoding.group or stored.group)
        num_groups = inputs // (encoding.group or inputs)
        zeros = None if self.zeros is None else self.zeros.repeat_interleave(repeats, 1)[:, :num_groups]
        return encoding.layout, self.scales.float().repeat_interleave(repeats, 1)[:, :num_groups], zeros

    def packed(self, stored: StoredTensor) -> Quantised:
        layout, scales, zeros = self._regrouped(stored)
        return Quantised.pack(layout, self.codes, scales.T, None if zeros is None else zeros.T)

    def widened(self, stored: StoredTensor, encoding: Encoding) -> Quantised:
        """Pack the same weights in an encoding from `common_encoding`."""
        layout, scales, offsets = self._regrouped(stored)
        codes = self.codes
        zero = middle(layout)
        if not layout.startswith("int"):
            unit = 0.5 if layout == "fp4" else 1
            zero = middle("int8")
            codes = (decode(layout, codes) / unit + zero).to(torch.uint8)
            scales = scales * unit
        if encoding.zeros is None:
            codes = codes + (middle(encoding.layout) - zero)
        elif offsets is None:
            offsets = scales * zero
        repeats = codes.shape[1] // (encoding.group or codes.shape[1]) // scales.shape[1]
        offsets = None if offsets is None else offsets.repeat_interleave(repeats, 1).T
        return Quantised.pack(encoding.layout, codes, scales.repeat_interleave(repeats, 1).T, offsets)

    def unpacked(self, stored: StoredTensor) -> Tensor:
        """Return the weights in fp32, with the inputs in the model's order."""
        layout, scales, zeros = self._regrouped(stored)
        values = decode(layout, self.codes).unflatten(1, (scales.shape[1], -1))
        scales = scales[..., None]
        if zeros is not None and zeros.is_floating_point():
            weights = (values * scales - zeros[..., None]).flatten(1)
        else:
            zero_points = middle(layout) if zeros is None else zeros[..., None]
            weights = ((values - zero_points) * scales).flatten(1)
        return weights if stored.order is None else weights[:, stored.order.argsort().to(weights.device)]
