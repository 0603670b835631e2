"""Fetches the experts that a step has chosen from pinned host memory, in two launches, with nothing read back.

    chosen    [rows, k] int64
    live      [rows] int32, negative for a row of padding
    host      [experts, bytes] uint8: one layer's records, in pinned memory
    slots     see `moe.Slots`

One program finds the experts that have no slot, and gives each the least recently used. Then many copy those records,
reading the host's memory themselves, and are bound by the PCIe link. All is on one stream, so a slot is neither read
before it is full nor overwritten while it is in use.

A step with more choices than there are experts would flush the whole cache. What it fetches is the first to go.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.experts import expert_of
from kvboost_triton.kernels.launch import needs_gpu, on_grid
from kvboost_triton.moe import LONG_AGO, Slots

PAIRS = tl.constexpr(32)
WORDS = tl.constexpr(4096)
OLD = tl.constexpr(LONG_AGO)


@triton.jit(do_not_specialize=["pairs", "layer", "count"], do_not_specialize_on_alignment=["chosen", "live"])
def _slots_assign(
    chosen: tl.tensor,
    live: tl.tensor,
    owners: tl.tensor,
    used: tl.tensor,
    places: tl.tensor,
    misses: tl.tensor,
    counters: tl.tensor,
    pairs: tl.tensor,
    layer: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    slot = tl.arange(0, SLOTS)
    choices = tl.zeros(expert.shape, tl.int32)
    for first in range(0, pairs, PAIRS):
        wanted = expert_of(chosen, live, first + tl.arange(0, PAIRS), pairs, K, EXPERTS)
        choices += tl.sum(((wanted[None, :] == expert[:, None]) & (wanted < EXPERTS)[None, :]).to(tl.int32), 1)
    place = tl.load(places + layer * EXPERTS + expert, mask=choices > 0, other=0)
    is_held = tl.load(owners + place, mask=choices > 0, other=-1) == layer * EXPERTS + expert
    clock = tl.load(counters) + 1
    fetched = tl.load(counters + 2)
    now = clock.to(tl.int32)
    tl.store(used + place, now, mask=is_held)
    tl.debug_barrier()  # other threads read those stamps
    ages = tl.where(slot < count, now - tl.load(used + slot, mask=slot < count, other=0), 0).to(tl.uint32, bitcast=True)
    tl.debug_barrier()  # every warp has read the stamps and the counters before any are written again
    missing = tl.where((choices > 0) & ~is_held, expert, EXPERTS)
    stamp = tl.where(tl.sum(choices) > EXPERTS, now - OLD, now)
    total = tl.sum((missing < EXPERTS).to(tl.int32))
    for index in range(total):
        arriving = tl.min(missing)
        oldest = tl.min(tl.where(ages == tl.max(ages), slot, SLOTS))
        missing = tl.where(missing == arriving, EXPERTS, missing)
        ages = tl.where(slot == oldest, 0, ages)
        tl.store(places + layer * EXPERTS + arriving, oldest)
        tl.store(owners + oldest, layer * EXPERTS + arriving)
        tl.store(used + oldest, stamp)
        tl.store(misses + index, arriving)
    tl.store(counters, clock)
    tl.store(counters + 1, total.to(tl.int64))
    tl.store(counters + 2, fetched + total)


@triton.jit(do_not_specialize_on_alignment=["places"])
def _slots_fetch(
    host: tl.tensor,
    records: tl.tensor,
    places: tl.tensor,
    misses: tl.tensor,
    counters: tl.tensor,
    size: tl.tensor,
    slot_size: tl.tensor,
) -> None:
    if tl.program_id(1) < tl.load(counters + 1):
        expert = tl.load(misses + tl.program_id(1)).to(tl.int64)
        word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
        words = tl.load(host + expert * size + word, mask=word < size, other=0)
        tl.store(records + tl.load(places + expert).to(tl.int64) * slot_size + word, words, mask=word < size)


@needs_gpu
def fetch_experts(chosen: Tensor, live: Tensor, host: Tensor, slots: Slots, layer: int) -> None:
    """Give each expert that a live row has chosen a slot, in place of the least recently used. See `Slots.places`."""
    slots.check(chosen, live, host, layer)
    count, slot_bytes = slots.records.shape
    experts, size = host.shape
    pairs = chosen.numel()
    width = 1 << (count - 1).bit_length()
    sizes = {"K": chosen.shape[1], "EXPERTS": experts, "SLOTS": width, "num_warps": 16 if width > 4096 else 8}
    on_grid(_slots_assign, 1)(chosen.contiguous(), live.contiguous(), *slots[1:], pairs, layer, count, **sizes)
    on_grid(_slots_fetch, -(-size // 4 // WORDS.value), min(pairs, experts))(
        host.view(torch.int32),
        slots.records.view(torch.int32),
        slots.places[layer],
        slots.misses,
        slots.counters,
        size // 4,
        slot_bytes // 4,
    )
