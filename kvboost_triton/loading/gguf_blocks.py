"""GGUF's block types that stay packed. Each function takes blocks as [rows, blocks, bytes]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvboost_triton.loading.stored import Codes, Stored


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16).float()


def _fields(octets: Tensor, bits: int, run: int) -> Tensor:
    """The fields of bytes that come in runs: the lowest bits of a whole run, then its next bits, and so on."""
    runs = octets.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _small(blocks: Tensor, has_minimum: bool, has_fifth_bit: bool) -> Codes:
    """32 weights: a scale, perhaps a minimum, perhaps 4 bytes of fifth bits, and 16 of nibbles."""
    codes = _fields(blocks[..., -16:], 4, 16)
    if has_fifth_bit:
        codes |= _fields(blocks[..., -20:-16], 1, 1) << 4
    return Codes(codes, _half(blocks, 0), -_half(blocks, 2) if has_minimum else None)


def _k(blocks: Tensor, has_fifth_bit: bool) -> Codes:
    """256 weights: two halves, eight pairs of 6-bit factors for them, perhaps 32 bytes of fifth bits, and nibbles."""
    codes, (scales, minima, rest) = _fields(blocks[..., -128:], 4, 32), blocks[..., 4:16].chunk(3, -1)
    if has_fifth_bit:
        codes |= _fields(blocks[..., 16:48], 1, 32) << 4
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    minima = torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], -1)
    return Codes(codes, _half(blocks, 0) * scales, _half(blocks, 2) * minima)


def _q6_k(blocks: Tensor) -> Codes:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    return Codes(codes, _half(blocks, 208) * blocks[..., 192:208].view(torch.int8))


class BlockType(NamedTuple):
    layout: str
    group: int
    zeros: str | None
    split: Callable[[Tensor], Codes]

    def codes(self, blocks: Tensor) -> Codes:
        codes, scales, zeros = self.split(blocks)
        return Codes(codes.flatten(1), scales.flatten(1), None if zeros is None else zeros.flatten(1))


# Where a row is no multiple of 256, a K-quant's file has one of the first five in its place.
PACKED = {
    "Q4_0": BlockType("int4", 32, None, lambda blocks: _small(blocks, False, False)),
    "Q4_1": BlockType("int4", 32, "offsets", lambda blocks: _small(blocks, True, False)),
    "Q5_0": BlockType("int5", 32, None, lambda blocks: _small(blocks, False, True)),
    "Q5_1": BlockType("int5", 32, "offsets", lambda blocks: _small(blocks, True, True)),
    "Q8_0": BlockType("int8", 32, None, lambda blocks: Codes(blocks[..., 2:] ^ 128, _half(blocks, 0))),
    "Q4_K": BlockType("int4", 32, "offsets", lambda blocks: _k(blocks, False)),
    "Q5_K": BlockType("int5", 32, "offsets", lambda blocks: _k(blocks, True)),
    "Q6_K": BlockType("int6", 16, None, _q6_k),
}


def stored_matrix(tensor: Any, data: np.ndarray, order: Tensor | None = None) -> Stored:
    """One matrix of a tensor, whose `data` has a row for each output."""
    import gguf

    kind, shape = tensor.tensor_type, (len(data), int(tensor.shape[0]))
    if block := PACKED.get(kind.name):

        def codes(rows: slice, device: torch.device) -> Any:
            return block.codes(
                torch.tensor(data[rows], device=device).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1]))
            )

        return Stored(tensor.name, shape, codes, block.layout, block.group, block.zeros, order)

    def floats(rows: slice, device: torch.device) -> Tensor:
        values = torch.tensor(gguf.dequantize(data[rows], kind), device=device)
        return values if order is None else values[:, order.argsort().to(device)]

    note = None if kind.name in ("F32", "F16", "BF16") else f"the kernels do not read {kind.name}"
    return Stored(tensor.name, shape, floats, note=note)
