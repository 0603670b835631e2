"""Faster forms of `reference.attention`, for CPUs and old GPUs. They use PyTorch's fused SDPA wherever they can."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvboost_triton.batch import Extent, PagedBatch, check_options, oldest_key
from kvboost_triton.reference.attention import MAX_SCORES, by_kv_head, by_row, scaled_scores, visible, with_sinks


def _read_pages(pages: Tensor, table: Tensor, extent: Extent, oldest: int) -> Tensor:
    """Do what `read_sequence` does, by whole pages, and with no copy where those are neighbours."""
    size = pages.shape[1]
    first = oldest // size
    end = extent.highest // size + 1
    if extent.first_page is None:
        read = pages.index_select(0, table[first:end])
    else:
        read = pages[extent.first_page + first : extent.first_page + end]
    return read.flatten(0, 1)[oldest - first * size : extent.highest + 1 - first * size].transpose(0, 1)[:, None]


def _blocks(batch: PagedBatch, extent: Extent, oldest: int, scores_a_key: int) -> Iterator[tuple[slice, int]]:
    """Yield blocks of a sequence's rows, each with the number of keys up to its last query."""
    keys = extent.highest + 1 - oldest
    most = 256 if extent.consecutive and extent.stop - extent.start >= 512 else 64
    step = max(1, min(most, MAX_SCORES // (keys * scores_a_key)))
    for start in range(extent.start, extent.stop, step):
        rows = slice(start, min(start + step, extent.stop))
        yield rows, min(keys, int(batch.host_positions[rows].max()) + 1 - oldest)


def _masked(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float, softcap: float | None, wants_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Attend a block of [kv_heads, group, rows, head_size]. SDPA takes a group as more rows, and so reads K once."""
    if softcap or (wants_lse and not q.is_cpu):
        scores = scaled_scores(q, k, seen, scale, softcap)
        return (scores.softmax(-1) @ v.to(scores.dtype)).to(q.dtype), scores.logsumexp(-1)
    rows = q.reshape(len(q), 1, -1, q.shape[3]).contiguous()
    mask = q.new_zeros((q.shape[1], *seen.shape)).masked_fill_(~seen, -torch.inf).flatten(0, 1)
    if not wants_lse:
        return scaled_dot_product_attention(rows, k, v, mask, scale=scale).reshape(q.shape), None
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(rows, k, v, attn_mask=mask, scale=scale)
    return out.reshape(q.shape), lse.reshape(q.shape[:3])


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
    """Compute what `attention.paged_attention` does."""
    batch.check(q, k, length, latent)
    check_options(q, window, chunk, sinks)
    heads = q.shape[1]
    kv_heads = k.shape[2]
    needs_lse = return_lse or sinks is not None
    fused = not (softcap or needs_lse)  # SDPA has neither
    outs = []
    sums = []
    for index, extent in enumerate(batch.extents):
        if length and length <= extent.highest:
            extent = extent._replace(highest=length - 1, consecutive=False)
        oldest = oldest_key(extent.lowest, window, chunk, origin)
        keys, values = (_read_pages(pages, batch.page_table[index], extent, oldest) for pages in (k, v))
        if latent:  # SDPA's fast forms need values as wide as the keys
            keys = torch.cat([keys, values], dim=3)
            values = keys
        queries = q[extent.start : extent.stop]
        count = keys.shape[2]
        if fused and len(queries) == 1:  # a decode sees all that was read, and its group can stand in for rows
            out = scaled_dot_product_attention(queries.reshape(kv_heads, 1, -1, q.shape[2]), keys, values, scale=scale)
            outs.append(out.reshape(queries.shape))
            continue
        if fused and extent.consecutive and not (extent.lowest or oldest_key(count - 1, window, chunk, origin)):
            keys, values = (part.expand(-1, heads // kv_heads, -1, -1) for part in (keys, values))
            out = scaled_dot_product_attention(by_kv_head(queries, kv_heads), keys, values, is_causal=True, scale=scale)
            outs.append(by_row(out))
            continue
        for rows, reach in _blocks(batch, extent, oldest, heads // kv_heads if fused else heads):
            block = by_kv_head(q[rows], kv_heads)
            seen = visible(batch.positions[rows], oldest, reach, window, chunk, origin)
            out, lse = _masked(block, keys[:, :, :reach], values[:, :, :reach], seen, scale, softcap, needs_lse)
            outs.append(by_row(out))
            sums += [] if lse is None else [by_row(lse)]
    out = (outs[0] if len(outs) == 1 else torch.cat(outs))[..., -latent:]
    if not needs_lse:
        return out, None
    out, total = with_sinks(out, torch.cat(sums), sinks)
    return out.to(q.dtype), total if return_lse else None
