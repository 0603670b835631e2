"""Paged attention in plain PyTorch, in the inputs' precision (float64 included)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvboost_triton.batch import Extent, PagedBatch

MAX_SCORES = 1 << 24  # the most scores, or mask entries, held at a time


def read_sequence(pages: Tensor, table: Tensor, extent: Extent, oldest: int) -> Tensor:
    """One sequence's positions from `oldest` to its highest query, as [kv_heads, 1, keys, head_size]."""
    size = pages.shape[1]
    first, end = oldest // size, extent.highest // size + 1
    if extent.first_page is None:
        own = pages.index_select(0, table[first:end])
    else:
        own = pages[extent.first_page + first : extent.first_page + end]
    return own.flatten(0, 1)[oldest - first * size : extent.highest + 1 - first * size].transpose(0, 1)[:, None]


def visible(positions: Tensor, oldest: int, keys: int, window: int | None) -> Tensor:
    """[queries, keys]: whether each query sees each key, the first of which is at `oldest`."""
    key = torch.arange(oldest, oldest + keys, dtype=positions.dtype, device=positions.device)
    seen = key <= positions[:, None]
    return seen & (key > positions[:, None] - window) if window else seen


def scaled_scores(q: Tensor, k: Tensor, seen: Tensor, scale: float, softcap: float | None) -> Tensor:
    precise = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(precise) * scale) @ k.to(precise).mT
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    return scores.masked_fill_(~seen, -torch.inf)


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
) -> tuple[Tensor, Tensor | None]:
    """Attend each packed query to its sequence's paged keys. Returns the output and, on request, its log-sum-exp.

    With `length`, the pages hold only so many keys, and queries may stand past them. Each must still see one.
    """
    batch.check(q, k, length)
    heads, kv_heads = q.shape[1], k.shape[2]
    fused = not (softcap or return_lse)
    outs, sums = [], []
    for index, extent in enumerate(batch.extents):
        if length and length <= extent.highest:
            extent = extent._replace(highest=length - 1, consecutive=False)
        oldest = max(0, extent.lowest - window + 1) if window else 0
        keys, values = (read_sequence(pages, batch.page_table[index], extent, oldest) for pages in (k, v))
        own, count = q[extent.start : extent.stop], keys.shape[2]
        if fused and len(own) == 1:  # sees all that was read, and the group can stand in for the rows
            out = scaled_dot_product_attention(own.reshape(kv_heads, 1, -1, q.shape[2]), keys, values, scale=scale)
            outs.append(out.reshape(own.shape))
            continue
        own = own.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)  # [kv_heads, group, rows, head_size]
        keys, values = (part.expand(-1, heads // kv_heads, -1, -1) for part in (keys, values))
        if fused and extent.consecutive and extent.lowest == 0 and count <= (window or count):
            outs.append(_packed(scaled_dot_product_attention(own, keys, values, is_causal=True, scale=scale)))
            continue
        # Queries go in blocks, and each block stops at its own last key.
        step = max(1, min(64 if own.shape[2] < 512 else 256, MAX_SCORES // (count if fused else count * heads)))
        for first in range(0, own.shape[2], step):
            rows = slice(extent.start + first, min(extent.start + first + step, extent.stop))
            some, reach = (
                own[:, :, first : first + step],
                min(count, int(batch.host_positions[rows].max()) + 1 - oldest),
            )
            near_keys, near_values = keys[:, :, :reach], values[:, :, :reach]
            seen = visible(batch.positions[rows], oldest, reach, window)
            if fused:
                outs.append(_packed(scaled_dot_product_attention(some, near_keys, near_values, seen, scale=scale)))
            else:
                scores = scaled_scores(some, near_keys, seen, scale, softcap)
                outs.append(_packed(scores.softmax(-1) @ near_values.to(scores.dtype)).to(q.dtype))
                sums.append(_packed(scores.logsumexp(-1)))
    return outs[0] if len(outs) == 1 else torch.cat(outs), torch.cat(sums) if return_lse else None


def _packed(grouped: Tensor) -> Tensor:
    """[kv_heads, group, rows, ...] to [rows, heads, ...]."""
    return grouped.movedim(2, 0).flatten(1, 2)
