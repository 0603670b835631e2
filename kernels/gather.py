"""Copy tokens' keys and values from slot to slot, for all layers in one launch.

    source, target               [layers, 2, pages, page_size, kv_heads, head_size], contiguous
    source_slots, target_slots   [tokens] int32

`source` may be `target`, provided that no slot is both read and written. Bound by bytes: each is
read once and written once.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.tiles import padded

TILE_ELEMENTS = 2048


@triton.jit(
    do_not_specialize=["source_size", "target_size", "tokens", "kv_heads"],
    do_not_specialize_on_alignment=["source_slots", "target_slots"],
)
def _paged_gather(
    source: tl.tensor,
    target: tl.tensor,
    source_slots: tl.tensor,
    target_slots: tl.tensor,
    source_size: tl.tensor,
    target_size: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    plane = tl.program_id(1).to(tl.int64)  # one layer's keys, or its values
    token, head, channels = pair // kv_heads, pair % kv_heads, tl.arange(0, WIDTH)[None, :]
    live = token < tokens
    read = ((plane * source_size + tl.load(source_slots + token, mask=live, other=0)) * kv_heads + head) * HEAD
    write = ((plane * target_size + tl.load(target_slots + token, mask=live, other=0)) * kv_heads + head) * HEAD
    mask = live[:, None] & (channels < HEAD)
    tl.store(target + write[:, None] + channels, tl.load(source + read[:, None] + channels, mask, other=0.0), mask)


def paged_gather(source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
    """Copy every layer's keys and values from `source_slots` to `target_slots`."""
    layers, _, _, _, kv_heads, head_size = source.shape
    if (target.shape[0], *target.shape[4:]) != (layers, kv_heads, head_size) or len(source_slots) != len(target_slots):
        raise ValueError("source and target need the same layers and heads, and as many slots")
    if not all(part.is_contiguous() for part in (source, target, source_slots, target_slots)):
        raise ValueError("the pages and the slots must be contiguous")
    width, tokens = padded(head_size), len(source_slots)
    pairs = max(1, TILE_ELEMENTS // width)
    _paged_gather[-(-tokens * kv_heads // pairs), 2 * layers](
        source,
        target,
        source_slots,
        target_slots,
        source_size=source.shape[2] * source.shape[3],
        target_size=target.shape[2] * target.shape[3],
        tokens=tokens,
        kv_heads=kv_heads,
        HEAD=head_size,
        WIDTH=width,
        PAIRS=pairs,
        enable_fp_fusion=True,
    )
