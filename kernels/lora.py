"""Adds LoRA with an adapter for each row, in two launches: out[row] += x[row] @ down[slot].T @ up[slot].

    out       [rows, outputs]
    x         [rows, inputs]
    slots     [rows] int32; negative for a row without an adapter
    factors   see `lowrank.Factors`

Rows go in tiles of 16, in the order that they have. A tile reads the factors of each adapter among its rows once, and
no others, so an idle adapter costs nothing. Few rows are bound by latency, and many by the bytes of x and out.
"""

from __future__ import annotations

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.launch import Launch, needs_gpu, planned
from kvboost_triton.kernels.tiles import current_gpu
from kvboost_triton.lowrank import Factors

ROWS = tl.constexpr(16)
RANKS = tl.constexpr(16)
BLOCK = tl.constexpr(128)
NONE = tl.constexpr(1 << 30)  # a slot after all others
MAX_SPLITS = 8


@triton.jit
def _slots(slots: tl.tensor, row: tl.tensor, rows: tl.tensor, count: tl.tensor) -> tl.tensor:
    slot = tl.load(slots + row, mask=row < rows, other=-1)
    return tl.where((slot >= 0) & (slot < count), slot, NONE)


@triton.jit(
    do_not_specialize=["rows", "count", "ranks", "rank_blocks", "turns"], do_not_specialize_on_alignment=["slots"]
)
def _lora_shrink(
    x: tl.tensor,
    down: tl.tensor,
    hidden: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    ranks: tl.tensor,
    rank_blocks: tl.tensor,
    turns: tl.tensor,
    inputs: tl.tensor,
) -> None:
    """Write hidden[split, projection and block of ranks, row] for the rows of one of a tile's `turns` adapters."""
    row = tl.program_id(0) // turns * ROWS + tl.arange(0, ROWS)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    row_slots = _slots(slots, row, rows, count)
    slot = tl.min(row_slots)
    for _ in range(tl.program_id(0) % turns):
        slot = tl.min(tl.where(row_slots > slot, row_slots, NONE))
    if slot == NONE:
        return
    first = tl.load(starts + slot) + tl.program_id(1) % rank_blocks * RANKS
    stop = tl.load(starts + slot + 1)
    if first >= stop:
        return
    rank = first + tl.arange(0, RANKS)
    mine = (row_slots == slot)[:, None]
    blocks = tl.cdiv(inputs, BLOCK)
    x += (row.to(tl.int64) * inputs)[:, None]
    down += ((tl.program_id(1) // rank_blocks * ranks + rank).to(tl.int64) * inputs)[:, None]
    acc = tl.zeros((ROWS, RANKS), tl.float32)
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        factor = tl.load(down + at, mask=(rank < stop)[:, None] & (at < inputs), other=0.0)
        acc = tl.dot(
            tl.load(x + at, mask=mine & (at < inputs), other=0.0), tl.trans(factor), acc, input_precision="ieee"
        )
    entry = (split * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * rows + row
    tl.store(hidden + entry[:, None] * RANKS + tl.arange(0, RANKS)[None, :], acc, mask=mine)


@triton.jit(do_not_specialize=["rows", "count", "rank_blocks", "splits"], do_not_specialize_on_alignment=["slots"])
def _lora_expand(
    out: tl.tensor,
    up: tl.tensor,
    hidden: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    rank_blocks: tl.tensor,
    splits: tl.tensor,
    ends: tl.tuple,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    part = tl.program_id(2)
    first = tl.where(part == 0, 0, tl.where(part == 1, ends[0], ends[1])) + tl.program_id(1) * BLOCK
    stop = tl.where(part == 0, ends[0], tl.where(part == 1, ends[1], ends[2]))
    row_slots = _slots(slots, row, rows, count)
    row_starts = tl.load(starts + row_slots, mask=row_slots < NONE, other=0)
    row_ranks = tl.load(starts + row_slots + 1, mask=row_slots < NONE, other=0) - row_starts
    if (first >= stop) | (tl.max(row_ranks) == 0):
        return
    output = first + tl.arange(0, BLOCK)[None, :]
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    for block in range(tl.cdiv(tl.max(row_ranks), RANKS)):
        live = row_ranks > block * RANKS
        shrunk = tl.zeros((ROWS, RANKS), tl.float32)
        for split in range(splits):
            entry = ((split * tl.num_programs(2) + part) * rank_blocks + block).to(tl.int64) * rows + row
            shrunk += tl.load(
                hidden + entry[:, None] * RANKS + tl.arange(0, RANKS)[None, :], mask=live[:, None], other=0.0
            )
        slot = tl.min(tl.where(live, row_slots, NONE))
        while slot < NONE:
            rank = tl.load(starts + slot) + block * RANKS + tl.arange(0, RANKS)[:, None]
            mask = (rank < tl.load(starts + slot + 1)) & (output < stop)
            factor = tl.load(up + rank.to(tl.int64) * ends[2] + output, mask=mask, other=0.0)
            mine = tl.where((row_slots == slot)[:, None], shrunk, 0.0).to(factor.dtype)
            acc = tl.dot(mine, factor, acc, input_precision="ieee")
            slot = tl.min(tl.where(live & (row_slots > slot), row_slots, NONE))
    out += row.to(tl.int64)[:, None] * ends[2] + output
    changed = (row_ranks > 0)[:, None] & (output < stop)
    tl.store(out, (tl.load(out, mask=changed, other=0.0).to(tl.float32) + acc).to(out.dtype.element_ty), mask=changed)


@planned
def _plan(
    out: Tensor, x: Tensor, slots: Tensor, down: Tensor, up: Tensor, starts: Tensor, widths: tuple[int, ...], rank: int
) -> tuple[Launch, Launch, int]:
    Factors(down, up, starts, widths, rank).check(out, x, slots)
    rows, inputs = x.shape
    count = len(starts) - 1
    rank_blocks = -(-rank // RANKS.value)
    tiles = -(-rows // ROWS.value)
    turns = min(ROWS.value, count, rows)
    columns = len(widths) * rank_blocks
    splits = max(1, min(2 * current_gpu().processors // (tiles * columns), MAX_SPLITS, inputs // (2 * BLOCK.value)))
    shared = {"rows": rows, "count": count, "rank_blocks": rank_blocks}
    ends = (*itertools.accumulate((*widths, 0, 0)),)[:3]
    shrink = Launch(_lora_shrink, (tiles * turns, columns, splits), **shared, ranks=len(up), turns=turns, inputs=inputs)
    # Two warps give each thread 16 bytes of `hidden`. Left to itself, the assembler spills a few registers.
    grid = tiles, -(-max(widths) // BLOCK.value), len(widths)
    expand = Launch(_lora_expand, grid, **shared, splits=splits, ends=ends, num_warps=2, maxnreg=168)
    return shrink, expand, splits * columns * rows * RANKS.value


@needs_gpu
def add_lora(out: Tensor, x: Tensor, slots: Tensor, factors: Factors) -> None:
    """Add to each row of `out` what the adapter in its slot makes of its row of `x`. A negative slot has none."""
    if not len(slots):
        return
    shrink, expand, floats = _plan(out, x, slots, *factors)
    hidden = x.new_empty(floats, dtype=torch.float32)
    shrink(x, factors.down, hidden, slots, factors.starts)
    expand(out, factors.up, hidden, slots, factors.starts)
