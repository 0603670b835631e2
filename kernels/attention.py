"""Computes paged flash attention over a packed, ragged batch.

    q         [rows, heads, head_size]
    k, v      [pages, page_size, kv_heads, head_size]
    returns   [rows, heads, head_size], and the log-sum-exp of the scores, [rows, heads] in fp32

A query at position p sees the keys at positions j with 0 <= p - j < window and j < length. A tile's rows are
(query, head) pairs that share one KV head, so a group reads its keys once. Prefill is bound by
FLOPs and decode by the bytes of K and V. When there are too few tiles to fill the GPU, each
tile's keys are split among several programs and a second kernel merges their results. Decodes and drafts
have a launch and a small tile of their own. Where they end is read on the device, so a graph serves any mix.

With `latent`, as in MLA, a key is a token's k and v laid end to end, and q is as wide as both. The key's last `latent`
channels are also its value, and are read once for both. The ROTARY channels before them are those that RoPE rotates.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.batch import PagedBatch, Segment, check_options, check_shapes
from kvboost_triton.kernels.launch import Launch, needs_gpu, planned
from kvboost_triton.kernels.scores import LOG2_E, capped, load_latent, load_rotary, load_rows, locate, products
from kvboost_triton.kernels.tiles import (
    DECODE_ROWS,
    attention_name,
    attention_tiles,
    current_gpu,
    padded,
    rotary_width,
    tuned,
)

# The running maximum starts finite, so a row whose keys are all masked never meets inf - inf.
FLOOR = tl.constexpr(-1e30)
NO_WINDOW = 1 << 30
NO_KEY = tl.constexpr(1 << 30)  # in every query's future
MAX_SPLITS = 64
MIN_SPLIT_KEYS = 256
SCRATCH_FLOATS = 8 << 20  # the most for partial results


class _AttentionLaunches(NamedTuple):
    launches: list[tuple[Launch, Launch | None]]  # for each segment: attention, and the merge of its splits
    shape: tuple[int, int, int]
    scratch_floats: int


@triton.jit
def _absorb(
    acc: tl.tensor, total: tl.tensor, top: tl.tensor, scores: tl.tensor, unit: tl.tensor, v: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Take one step of the online softmax."""
    new_top = tl.maximum(top, tl.max(scores, 1) * unit)
    weights = tl.exp2(scores * unit - new_top[:, None])
    decay = tl.exp2(top - new_top)
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    return acc, total * decay + tl.sum(weights, 1), new_top


@triton.jit
def _attend_block(
    state: tl.tuple,
    q: tl.tensor,
    q_rotary: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    ROTARY: tl.constexpr,
    HEAD: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add a block of keys, which begin at the offsets `rows`, to the softmax. `seen` is None where all are."""
    WIDTH: tl.constexpr = q.shape[1]
    at = rows + tl.arange(0, WIDTH)[None, :]
    if ROTARY:
        v = load_latent(k_ptr + rows, v_ptr + rows, live, ROTARY, HEAD, WIDTH)
        scores = products(q, v) + products(q_rotary, load_rotary(k_ptr + rows, 1, live, ROTARY, q_rotary.shape[1]))
    else:
        scores = products(q, load_rows(k_ptr + at, live, HEAD, WIDTH))
    scores, unit = capped(scores, scale, SOFTCAP)
    if seen is not None:
        scores = tl.where(seen, scores, -float("inf"))
    if not ROTARY:
        v = load_rows(v_ptr + at, live, HEAD, WIDTH)
    elif q.dtype == tl.float32:  # read again, since shared memory has no room for it in two layouts at once
        tl.debug_barrier()
        v = load_latent(k_ptr + rows, v_ptr + rows, live, ROTARY, HEAD, WIDTH)
    return _absorb(state[0], state[1], state[2], scores, unit, v)


@triton.jit
def _find_tile(
    starts: tl.tensor, low: tl.tensor, high: tl.tensor, tile: tl.tensor, group: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the sequence in [low, high) that owns a tile, and the tile's number within it.

    Sequence s owns the numbers from starts[s] * group // ROWS + s on: enough for its rows, with
    at most one to spare, and known without a prefix sum.
    """
    tile += tl.load(starts + low) * group // ROWS + low
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) * group // ROWS + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, tile - (tl.load(starts + low) * group // ROWS + low)


@triton.jit(
    do_not_specialize=["table_stride", "segment", "least_share", "group", "window", "length", "origin"],
    do_not_specialize_on_alignment=["lse_ptr", "positions", "starts", "page_table", "bounds", "sinks"],
)
def _attention(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scratch: tl.tensor,
    lse_ptr: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    page_table: tl.tensor,
    bounds: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tuple,
    q_strides: tl.tuple,
    kv_strides: tl.tuple,
    table_stride: tl.tensor,
    segment: tl.tensor,
    least_share: tl.tensor,
    group: tl.tensor,
    window: tl.tensor,
    length: tl.tensor,
    origin: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_WIDTH: tl.constexpr,
    DECODE: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EDGE_KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    first = tl.load(bounds + segment)
    stop = tl.load(bounds + segment + 1)
    first_row = tl.load(starts + first)
    stop_row = tl.load(starts + stop)
    is_plain = stop_row - first_row == stop - first if DECODE else False  # one row, and so one tile, for each
    tiles = stop - first + tl.where(is_plain, 0, stop_row * group // ROWS - first_row * group // ROWS)
    backwards = tiles - 1 - tl.program_id(0)  # last tile first: it has the most keys to read
    if backwards < 0:
        return
    if is_plain:
        sequence = first + backwards
        tile = backwards * 0
    else:
        sequence, tile = _find_tile(starts, first, stop, backwards, group, ROWS)
    start = tl.load(starts + sequence)
    pairs = (tl.load(starts + sequence + 1) - start) * group
    if tile * ROWS >= pairs:
        return

    pair = tile * ROWS + tl.arange(0, ROWS)
    clamped = tl.minimum(pair, pairs - 1)  # rows past the end repeat the last one, and are not stored
    row = start + clamped // group
    head = kv_head * group + clamped % group
    channels = tl.arange(0, WIDTH)
    q_rows = q_ptr + row.to(tl.int64) * q_strides[0] + head.to(tl.int64) * q_strides[1]
    # With no mask of rows, which Triton 3.8 would keep in registers until the store at the end, and spill for.
    all_rows = tl.full((ROWS,), True, tl.int1)
    q = load_rows(q_rows[:, None] + (ROTARY + channels[None, :].to(tl.int64)) * q_strides[2], all_rows, HEAD, WIDTH)
    q_rotary = load_rotary(q_rows[:, None], q_strides[2], all_rows, ROTARY, ROTARY_WIDTH) if ROTARY else q
    position = tl.load(positions + row)
    lowest = tl.min(position)
    highest = tl.max(position)
    if origin is None:
        reach = window
        first_seen = lowest - window + 1
        seen_by_all = highest - window + 1
    else:  # `window` is the size of a chunk, and a query sees back to the start of its own
        reach = ((position + origin) % window + 1)[:, None]
        first_seen = lowest - (lowest + origin) % window
        seen_by_all = highest - (highest + origin) % window

    # This program reads the key blocks [begin, end). Every row sees all of [clear, clear_end).
    oldest = tl.maximum(first_seen, 0)
    newest = tl.minimum(highest, length - 1)
    share = tl.maximum(tl.cdiv(newest // KEYS + 1 - oldest // KEYS, splits), least_share)
    begin = oldest // KEYS + split * share
    end = tl.maximum(tl.minimum(begin + share, newest // KEYS + 1), begin)
    clear = tl.minimum(tl.maximum(tl.cdiv(tl.maximum(seen_by_all, 0), KEYS), begin), end)
    clear_end = tl.maximum(tl.minimum(tl.minimum(lowest + 1, length) // KEYS, end), clear)

    table = page_table + sequence.to(tl.int64) * table_stride
    k_ptr += kv_head.to(tl.int64) * kv_strides[2]
    v_ptr += kv_head.to(tl.int64) * kv_strides[2]
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    top = tl.full((ROWS,), FLOOR, tl.float32)
    if sinks is not None:  # a key with no value, which the first split takes
        top = tl.where(split == 0, tl.maximum(tl.load(sinks + head).to(tl.float32) * LOG2_E, FLOOR), top)
        total += tl.where(split == 0, 1.0, 0.0)

    everything = tl.full((KEYS,), True, tl.int1)
    for block in range(clear, clear_end):
        rows = locate(table, block * KEYS + tl.arange(0, KEYS), everything, kv_strides, PAGE)
        acc, total, top = _attend_block(
            (acc, total, top), q, q_rotary, k_ptr, v_ptr, rows, everything, None, scale, SOFTCAP, ROTARY, HEAD
        )

    # The blocks at either edge need a mask, which needs registers: they go in smaller pieces, unpipelined.
    gap = (clear_end - clear) * KEYS
    for edge in tl.range(begin * KEYS, tl.minimum(end * KEYS, newest + 1) - gap, EDGE_KEYS, num_stages=1):
        keys = tl.where(edge < clear * KEYS, edge, edge + gap) + tl.arange(0, EDGE_KEYS)
        live = (keys >= oldest) & (keys <= newest)  # the other slots may hold anything, NaN included
        rows = locate(table, keys, live, kv_strides, PAGE)
        # A key in the future wraps round to a huge distance, so one comparison does for both ends.
        seen = (position[:, None] - tl.where(live, keys, NO_KEY)[None, :]).to(tl.uint32) < reach.to(tl.uint32)
        acc, total, top = _attend_block(
            (acc, total, top), q, q_rotary, k_ptr, v_ptr, rows, live, seen, scale, SOFTCAP, ROTARY, HEAD
        )

    # Partial results are [rows of the segment, heads, splits]. A split that saw no key has a log-sum-exp of -inf.
    row = start - tl.where(splits == 1, 0, tl.load(starts + tl.load(bounds + segment))) + pair // group
    entry = (row.to(tl.int64) * (tl.num_programs(1) * group) + kv_head * group + pair % group) * splits + split
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    lse = tl.where(empty, -float("inf"), (top + tl.log2(total)) / LOG2_E)
    tl.store((lse_ptr if splits == 1 else scratch + partials[0]) + entry, lse, mask=pair < pairs)
    at = entry[:, None] * HEAD + channels[None, :]
    mask = (pair < pairs)[:, None] & (channels < HEAD)[None, :]
    acc *= (1 / total)[:, None]
    if splits == 1:
        tl.store(out_ptr + at, acc.to(out_ptr.dtype.element_ty), mask=mask)
    elif begin < end:
        tl.store(scratch + partials[1] + at, acc, mask=mask)


@triton.jit(
    do_not_specialize=["segment", "heads", "splits"], do_not_specialize_on_alignment=["lse_ptr", "starts", "bounds"]
)
def _merge(
    out_ptr: tl.tensor,
    scratch: tl.tensor,
    lse_ptr: tl.tensor,
    starts: tl.tensor,
    bounds: tl.tensor,
    partials: tl.tuple,
    segment: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64)
    result = tl.load(starts + tl.load(bounds + segment)).to(tl.int64) * heads + entry
    if result >= tl.load(starts + tl.load(bounds + segment + 1)).to(tl.int64) * heads:
        return
    split = tl.arange(0, SPLITS)
    channels = tl.arange(0, WIDTH)
    lse = tl.load(scratch + partials[0] + entry * splits + split, mask=split < splits, other=-float("inf"))
    top = tl.max(lse)
    weights = tl.exp(lse - top)
    total = tl.sum(weights)
    at = (entry * splits + split)[:, None] * HEAD + channels[None, :]
    partial = load_rows(scratch + partials[1] + at, lse != -float("inf"), HEAD, WIDTH)
    out = tl.sum(partial * weights[:, None], 0) / total
    tl.store(out_ptr + result * HEAD + channels, out.to(out_ptr.dtype.element_ty), mask=channels < HEAD)
    tl.store(lse_ptr + result, top + tl.log(total))


def _splits(segment: Segment, tiles: int, kv_heads: int, reach: int, row_floats: int) -> int:
    """Return among how many programs a tile's keys are divided, so that they fill the GPU."""
    wanted = (4 if segment.short else 2) * current_gpu().processors // (tiles * kv_heads)
    return max(1, min(wanted, MAX_SPLITS, reach // MIN_SPLIT_KEYS, SCRATCH_FLOATS // (segment.rows * row_floats)))


@planned
def _plan(
    q: Tensor, k: Tensor, v: Tensor, page_table: Tensor, segments: tuple[Segment, ...], *options: Any
) -> _AttentionLaunches:
    rows, sinks, scale, window, softcap, length, chunk, origin, latent = options
    check_shapes(q, k, latent, rows)
    check_options(q, window, chunk, sinks)
    if k.shape != v.shape or k.stride() != v.stride() or k.dtype != v.dtype or k.stride(3) != 1:
        raise ValueError("k and v need the same shape, dtype and strides, with contiguous heads")
    heads = q.shape[1]
    head_size = latent or q.shape[2]
    window = window or chunk
    page_size, kv_heads = k.shape[1:3]
    group = heads // kv_heads
    arch = current_gpu().arch
    width = padded(head_size)
    tiles = attention_tiles(arch, head_size, q.dtype)
    reach = min(page_table.shape[1] * page_size, window or NO_WINDOW)
    launches = []
    floats = rows * heads  # the scratch begins with room for a log-sum-exp that nobody wants
    for number, segment in enumerate(segments):
        decode = segment.short and group <= DECODE_ROWS
        tile = tiles.decode if decode else tiles.prefill
        if q.dtype != torch.float32:
            tile = tuned(attention_name(head_size, bool(latent), decode), tile)
        full = -(-segment.rows * group // tile.rows)
        is_plain = decode and segment.exact and segment.rows == segment.sequences
        programs = segment.sequences if is_plain else full + segment.sequences
        fewest = 1 if segment.short else full  # a graph may hold one long context
        busy = programs if segment.exact else fewest
        splits = _splits(segment, busy, kv_heads, reach, heads * head_size)
        entries = segment.rows * heads * splits if splits > 1 else 0
        sums_at = -(-rows * heads // 16) * 16
        partials = sums_at, sums_at + -(-entries // 16) * 16  # where the splits' sums and outputs begin
        floats = max(floats, partials[1] + entries * head_size)
        shared = {"partials": partials, "segment": number, "HEAD": head_size, "WIDTH": width}
        attend = Launch(
            _attention,
            (programs, kv_heads, splits),
            **shared,
            q_strides=q.stride(),
            kv_strides=k.stride()[:3],
            table_stride=page_table.stride(0),
            least_share=1 if segment.exact else max(1, MIN_SPLIT_KEYS // tile.keys),
            group=group,
            window=min(window or NO_WINDOW, NO_WINDOW),
            length=length or NO_WINDOW,
            origin=origin if chunk else None,
            scale=float(scale),
            SOFTCAP=float(softcap) if softcap else None,
            ROTARY=q.shape[2] - head_size,
            ROTARY_WIDTH=rotary_width(q.shape[2] - head_size, tile.warps, tile.edge_keys, q.itemsize),
            DECODE=decode,
            PAGE=page_size,
            ROWS=tile.rows,
            KEYS=tile.keys,
            EDGE_KEYS=tile.edge_keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            # One such program fills a multiprocessor, yet the assembler would spill to stay at 168 or 128.
            # On sm_80 it would to stay at 96, in a decode with heads of 64.
            maxnreg=255 if width >= (256 if arch >= 120 else 512) or (arch, width, decode) == (80, 64, True) else None,
        )
        merge = Launch(_merge, (segment.rows * heads,), **shared, heads=heads, splits=splits, SPLITS=MAX_SPLITS)
        launches.append((attend, merge if splits > 1 else None))
    return _AttentionLaunches(launches, (rows, heads, head_size), floats)


@needs_gpu
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: PagedBatch,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    length: int | None = None,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    chunk: int | None = None,
    origin: int = 0,
    latent: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """Attend each packed query to its sequence's paged keys. Returns the output and, on request, its log-sum-exp.

    With `length`, the pages hold only so many keys, and queries may stand past them. Each must still see one.
    `sinks` is one more logit for each head, with no value. With `chunk`, a query sees only the keys of its own chunk,
    and chunks begin where `position + origin` is a multiple of it.
    """
    bounds = batch.bounds
    table = batch.page_table
    rows = batch.extents[-1].stop
    plan = _plan(q, k, v, table, batch.segments, rows, sinks, scale, window, softcap, length, chunk, origin, latent)
    batch.check_pool(k, length)
    out = q.new_empty(plan.shape)
    scratch = q.new_empty(plan.scratch_floats, dtype=torch.float32)
    lse = scratch.new_empty(plan.shape[:2]) if return_lse else scratch
    for attend, merge in plan.launches:
        attend(q, k, v, out, scratch, lse, batch.positions, batch.starts, table, bounds, sinks)
        if merge:
            merge(out, scratch, lse, batch.starts, bounds)
    return out, lse if return_lse else None
