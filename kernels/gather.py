"""Copies tokens' keys and values from slot to slot, for all layers in one launch, and re-rotates the keys.

    source, target               [layers, 2, pages, page_size, kv_heads, head_size], with layers or tokens outermost
    source_slots, target_slots   [tokens] int32

`source` may be `target`, provided that no slot is both read and written. Bound by bytes: each is
read once and written once.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.batch import check_slots
from kvboost_triton.kernels.arguments import slots_within
from kvboost_triton.kernels.launch import needs_gpu, on_grid
from kvboost_triton.kernels.tiles import padded
from kvboost_triton.rotation import Rotation

TILE_ELEMENTS = 2048


@triton.jit
def rotate(
    keys: tl.tensor, cos_sin: tl.tensor, live: tl.tensor, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """Rotate a [rows, width] tile of keys. `cos_sin` points at each row's cosines, which its sines follow."""
    if INTERLEAVED:
        even, odd = tl.split(tl.reshape(keys.to(tl.float32), (keys.shape[0], keys.shape[1] // 2, 2)))
        pairs = tl.arange(0, keys.shape[1] // 2)[None, :]
        at = cos_sin[:, None] + pairs
        mask = live[:, None] & (pairs < HALF)
        cos = tl.load(at, mask=mask, other=1.0)
        sin = tl.load(at + HALF, mask=mask, other=0.0)
        return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), keys.shape)
    elif keys.shape[1] > 256 and HALF & (HALF - 1) == 0:  # where a gather would need too many registers
        runs = tl.reshape(keys.to(tl.float32), (keys.shape[0], keys.shape[1] // (2 * HALF), 2, HALF))
        low, high = tl.split(tl.permute(runs, (0, 1, 3, 2)))
        pairs = tl.arange(0, keys.shape[1] // 2)[None, :]
        at = cos_sin[:, None] + pairs
        mask = live[:, None] & (pairs < HALF)
        cos = tl.reshape(tl.load(at, mask=mask, other=1.0), low.shape)
        sin = tl.reshape(tl.load(at + HALF, mask=mask, other=0.0), low.shape)
        return tl.reshape(tl.permute(tl.join(low * cos - high * sin, high * cos + low * sin), (0, 1, 3, 2)), keys.shape)
    else:
        channels = tl.arange(0, keys.shape[1])[None, :]
        at = cos_sin[:, None] + channels % HALF
        mask = live[:, None] & (channels < 2 * HALF)
        cos = tl.load(at, mask=mask, other=1.0)
        sin = tl.load(at + HALF, mask=mask, other=0.0)
        partner = tl.where(channels < HALF, channels + HALF, channels - HALF)
        partners = tl.gather(keys, tl.broadcast_to(partner, keys.shape), 1).to(tl.float32)
        return keys.to(tl.float32) * cos + tl.where(channels < HALF, -partners, partners) * sin


@triton.jit(
    do_not_specialize=[
        "source_plane",
        "source_slot",
        "target_plane",
        "target_slot",
        "tokens",
        "layers",
        "kv_heads",
        "kind_count",
    ],
    do_not_specialize_on_alignment=["source_slots", "target_slots", "kinds"],
)
def _paged_gather(
    source: tl.tensor,
    target: tl.tensor,
    source_slots: tl.tensor,
    target_slots: tl.tensor,
    cos_sin: tl.tensor,
    kinds: tl.tensor,
    source_plane: tl.tensor,
    source_slot: tl.tensor,
    target_plane: tl.tensor,
    target_slot: tl.tensor,
    tokens: tl.tensor,
    layers: tl.tensor,
    kv_heads: tl.tensor,
    kind_count: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    # Neighbouring programs take the same tokens in different layers, and so find the angles in the cache.
    layer = (tl.program_id(0) % layers).to(tl.int64)
    pair = tl.program_id(0) // layers * PAIRS + tl.arange(0, PAIRS)
    token = pair // kv_heads
    head = pair % kv_heads
    channels = tl.arange(0, WIDTH)[None, :]
    live = token < tokens
    read = tl.load(source_slots + token, mask=live, other=0).to(tl.int64) * source_slot + 2 * layer * source_plane
    write = tl.load(target_slots + token, mask=live, other=0).to(tl.int64) * target_slot + 2 * layer * target_plane
    read = (read * kv_heads + head) * HEAD
    write = (write * kv_heads + head) * HEAD
    source = source + read[:, None] + channels
    target = target + write[:, None] + channels
    mask = live[:, None] & (channels < HEAD)
    keys = tl.load(source, mask, other=0.0)
    values = tl.load(source + source_plane.to(tl.int64) * kv_heads * HEAD, mask, other=0.0)
    if HALF:
        token_cos_sin = cos_sin + (token.to(tl.int64) * kind_count + tl.load(kinds + layer)) * (2 * HALF)
        keys = rotate(keys, token_cos_sin, live, HALF, INTERLEAVED).to(keys.dtype)
    tl.store(target, keys, mask)
    tl.store(target + target_plane.to(tl.int64) * kv_heads * HEAD, values, mask)


def _strides(pages: Tensor) -> tuple[int, int]:
    """Return the strides from K to V and from one slot to the next, in units of one token's keys."""
    if pages.is_contiguous():
        return pages.shape[2] * pages.shape[3], 1
    if pages.permute(2, 3, 0, 1, 4, 5).is_contiguous():
        return 1, 2 * pages.shape[0]
    raise ValueError("the pages must be contiguous, with either layers or tokens outermost")


@needs_gpu
@slots_within(source_slots="source", target_slots="target", padded=False)
def paged_gather(
    source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor, rotation: Rotation | None = None
) -> None:
    """Copy every layer's keys and values from `source_slots` to `target_slots`, rotating the keys on the way."""
    check_slots(source, source_slots, all_layers=True)
    check_slots(target, target_slots, all_layers=True)
    layers, _, _, _, kv_heads, head_size = source.shape
    if (target.shape[0], *target.shape[4:]) != (layers, kv_heads, head_size) or len(source_slots) != len(target_slots):
        raise ValueError("source and target need the same layers and heads, and as many slots")
    if not (source_slots.is_contiguous() and target_slots.is_contiguous()):
        raise ValueError("the slots must be contiguous")
    width = padded(head_size)
    tokens = len(source_slots)
    if rotation:
        rotation.check(tokens, layers, head_size)
    pairs = max(1, TILE_ELEMENTS // width)
    on_grid(_paged_gather, -(-tokens * kv_heads // pairs) * layers)(
        source,
        target,
        source_slots,
        target_slots,
        rotation.cos_sin if rotation else None,
        rotation.kinds if rotation else None,
        *_strides(source),
        *_strides(target),
        tokens=tokens,
        layers=layers,
        kv_heads=kv_heads,
        kind_count=rotation.cos_sin.shape[1] if rotation else 0,
        HEAD=head_size,
        WIDTH=width,
        HALF=rotation.cos_sin.shape[3] if rotation else 0,
        INTERLEAVED=rotation is not None and rotation.interleaved,
        PAIRS=pairs,
    )
