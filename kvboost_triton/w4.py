"""4-bit weights, in the layout that the kernels read: w = (code - zero) * scale."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# The place of each of a word's eight codes. Neighbours lie 16 bits apart, so one mask takes out a pair of halves.
INTERLEAVED = (0, 4, 1, 5, 2, 6, 3, 7)
IN_ORDER = tuple(range(8))
SCRATCH_WEIGHTS = 16 << 20  # the most that are ever unpacked at a time


class Weights(NamedTuple):
    """One linear layer's 4-bit weights, with a scale and a zero for each group of inputs."""

    codes: Tensor  # [outputs, inputs / 8] int32, INTERLEAVED
    scales: Tensor  # [groups, outputs], in the dtype of the activations
    zeros: Tensor  # [groups, outputs] uint8

    @property
    def inputs(self) -> int:
        return 8 * self.codes.shape[1]

    @property
    def group(self) -> int:
        return self.inputs // len(self.scales)

    def outputs(self, start: int, stop: int) -> Weights:
        return Weights(self.codes[start:stop], self.scales[:, start:stop], self.zeros[:, start:stop])

    def check(self, x: Tensor | None = None, bias: Tensor | None = None) -> None:
        """Refuse what does not belong together, before a kernel reads out of bounds."""
        codes, scales, zeros = self
        sound = codes.is_contiguous() and (codes.dtype, zeros.dtype) == (torch.int32, torch.uint8)
        sound &= scales.shape == zeros.shape == (len(scales), len(codes)) and self.inputs % (32 * len(scales)) == 0
        if not (sound and scales.stride() == zeros.stride() and scales.stride(1) == 1):
            raise ValueError(
                f"codes of {list(codes.shape)} and scales of {list(scales.shape)} are not 4-bit weights "
                "with groups of a multiple of 32 inputs"
            )
        if x is not None and (x.ndim != 2 or x.shape[1] != self.inputs or x.dtype != scales.dtype):
            raise ValueError(f"expected {scales.dtype} rows of {self.inputs} inputs, not {x.dtype} {list(x.shape)}")
        if bias is not None and (bias.shape != (len(codes),) or not bias.is_contiguous()):
            raise ValueError(f"expected a contiguous bias of {len(codes)} outputs, not {list(bias.shape)}")


@contextlib.contextmanager
def fp32_sums(x: Tensor) -> Iterator[None]:
    """Make cuBLAS add up the parts of a split product in fp32, where by default it may use 16 bits."""
    flag = f"allow_{'bf16' if x.dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    if allowed := getattr(torch.backends.cuda.matmul, flag):
        setattr(torch.backends.cuda.matmul, flag, False)
    try:
        yield
    finally:
        if allowed:
            setattr(torch.backends.cuda.matmul, flag, True)


def unpack(words: Tensor, places: tuple[int, ...]) -> Tensor:
    """int32 [..., n] to uint8 [..., 8 * n]."""
    octets = words[..., None].contiguous().view(torch.uint8)
    nibbles = [octets[..., place // 2] >> 4 if place % 2 else octets[..., place // 2] & 15 for place in places]
    return torch.stack(nibbles, dim=-1).flatten(-2)


def pack(codes: Tensor, places: tuple[int, ...] = INTERLEAVED) -> Tensor:
    """uint8 [..., 8 * n] to int32 [..., n]."""
    items = codes.unflatten(-1, (-1, 8))
    octets = [items[..., places.index(place)] | items[..., places.index(place + 1)] << 4 for place in (0, 2, 4, 6)]
    return torch.stack(octets, dim=-1).flatten(-2).view(torch.int32)
