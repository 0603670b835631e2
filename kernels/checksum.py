"""Computes a checksum of a tensor's bytes, by which an engine notices that its caller has changed the weights.

    tensors   any shapes and dtypes, on one device
    returns   [tensors] int64

The bytes are read as rows of 1,024 int32. Each word is multiplied by an odd 64-bit number for its row and by one for
its column, and the products are added modulo 2^64. So a change to one word always shows, and any other accident is
missed about once in 2^31 times. Integer sums do not depend on their order, so the programs add theirs atomically.

Bound by bytes: each is read once.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.checksum_words import MIXERS, ROW_WORDS, as_words
from kvboost_triton.kernels.launch import needs_gpu, on_grid

TILE_ROWS = 4
TILES_A_PROGRAM = 8


@triton.jit
def _multipliers(places: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr) -> tl.tensor:
    mixed = (places + 1) * FIRST
    mixed = (mixed ^ (mixed >> 32)) * SECOND
    return (mixed ^ (mixed >> 32)) | 1


@triton.jit(do_not_specialize=["index", "count"])
def _checksum(
    words: tl.tensor,
    sums: tl.tensor,
    index: tl.tensor,
    count: tl.int64,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH).to(tl.int64)
    total = tl.zeros((ROWS, WIDTH), tl.int64)
    for tile in range(TILES):
        first_row = (tl.program_id(0).to(tl.int64) * TILES + tile) * ROWS
        rows = first_row + tl.arange(0, ROWS)
        offsets = rows[:, None] * WIDTH + columns[None, :]
        if (first_row + ROWS) * WIDTH <= count:  # a mask of any length would make the loads narrow
            values = tl.load(words + offsets)
        else:
            values = tl.load(words + offsets, mask=offsets < count, other=0)
        total += values.to(tl.int64) * _multipliers(WIDTH + rows, FIRST, SECOND)[:, None]
    tl.atomic_add(sums + index, tl.sum(tl.sum(total, 0) * _multipliers(columns, FIRST, SECOND)), sem="relaxed")


@needs_gpu
def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """Return an int64 for each tensor, which changes if any of its bytes changes or moves. All are on one device."""
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=tensors[0].device)
    for index, tensor in enumerate(tensors):
        words = as_words(tensor, alignment=16)
        on_grid(_checksum, -(-len(words) // (TILES_A_PROGRAM * TILE_ROWS * ROW_WORDS)))(
            words, sums, index, len(words), *MIXERS, WIDTH=ROW_WORDS, ROWS=TILE_ROWS, TILES=TILES_A_PROGRAM, num_warps=8
        )
    return sums
