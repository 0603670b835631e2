"""Keeps the part of a context that does not fit the pool in host memory, unquantised, and attends to it in pieces."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints, PagedBatch, oldest_key
from kvboost_triton.kv.groups import as_pages, token_bytes
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import Attend, LayerSpec

SEGMENT = 512  # host memory is taken for so many tokens at a time


class Overflow:
    """Holds the KV of one sequence's positions from `start` on."""

    def __init__(self, pool: KVPool, start: int) -> None:
        self.start = start
        self._pool = pool
        self._token_bytes = {layer.number: token_bytes(layer, pool.spec.dtype) for layer in pool.spec.stored_layers}
        self._segments: list[dict[int, Tensor]] = []  # by layer, the bytes of SEGMENT tokens

    def copy(self, position: int, slots: Ints, *, to_pool: bool) -> None:
        """Copy the tokens from `position` on to or from slots of the pool."""
        pool = self._pool
        stage = pool.staging.inward if to_pool else pool.staging.outward
        in_order = np.arange(len(slots), dtype="i")
        for group in pool.groups:
            on_device, first_slots = pool.upload(np.stack([pool.slots_in(group, slots), in_order]))
            for layer, planes in zip(group.layers, group.pages.split(1), strict=True):
                unit = self._token_bytes[layer.number]
                for buffer, tokens in stage(self._views(layer.number, position, position + len(slots)), unit):
                    count = tokens.stop - tokens.start
                    staged = (as_pages(buffer[: count * unit], planes), first_slots[:count])
                    paged = (planes, on_device[tokens])
                    source, target = (staged, paged) if to_pool else (paged, staged)
                    pool.ops.paged_gather(*source, *target)

    def attention(self, positions: Ints, pages: Sequence[int]) -> Attend:
        """Return the attention function for consecutive positions in the overflow. They also see the pool's `pages`."""
        pool = self._pool
        first = int(positions[0])
        end = int(positions[-1]) + 1
        batches: dict[tuple[int, ...], PagedBatch] = {}
        window_table = pool.window_pages.page_table(pages).tolist() if pool.window_pages and self.start else pages

        def attend(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            source = pool.spec.layers[layer.number].source
            stored = layer.number if source is None else source
            total = q.new_zeros((*q.shape[:2], layer.latent or q.shape[2]), dtype=torch.float32)
            total_lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
            no_sinks = None
            if layer.sinks is not None:
                # Sinks count once. Each piece gets sinks of no weight, so that no other kernel has to be compiled.
                total_lse[:] = layer.sinks
                no_sinks = torch.full_like(layer.sinks, -torch.inf)

            def merge(kv: tuple[Tensor, ...], start: int, stop: int, table: Sequence[int]) -> None:
                """Merge in the attention to positions [start, stop), by log-sum-exp."""
                low = max(first, start)
                high = min(end, _first_query_past(layer, stop - 1) or end)
                if low >= high:
                    return
                key = (start, stop, high, table is window_table)
                if key not in batches:
                    offsets = np.arange(low, high, dtype=np.int32) - start
                    batches[key] = PagedBatch.pack([offsets], [table], pool.upload)
                queries = slice(low - first, high - first)
                options = {"length": stop - start, "origin": start, "return_lse": True, **layer.options}
                out, lse = pool.ops.paged_attention(q[queries], *kv, batches[key], sinks=no_sinks, **options)
                assert lse is not None
                total[queries].lerp_(out.float(), torch.sigmoid(lse - total_lse[queries])[..., None])
                total_lse[queries] = torch.logaddexp(total_lse[queries], lse)

            def merge_staged(buffer: Tensor, start: int, tokens: slice) -> None:
                count = -(-(tokens.stop - tokens.start) // pool.page_size)
                kv = self._as_kv(buffer, count * pool.page_size, layer).unflatten(0, (count, -1)).unbind(2)
                merge(kv, start + tokens.start, start + tokens.stop, range(count))

            if self.start:
                table = window_table if pool.group_of(layer).has_window_pages else pages
                merge(pool.planes(layer), 0, self.start, table)
            oldest = max(self.start, oldest_key(first, layer.window, layer.chunk))
            unit = self._token_bytes[stored]
            for buffer, tokens in pool.staging.inward(self._views(stored, oldest, first), unit, pool.page_size):
                merge_staged(buffer, oldest, tokens)
            for buffer, tokens in pool.staging.outward(self._views(stored, first, end), unit, pool.page_size):
                torch.stack([k[tokens], v[tokens]], dim=1, out=self._as_kv(buffer, tokens.stop - tokens.start, layer))
                merge_staged(buffer, first, tokens)
            return total.to(q.dtype)

        return attend

    def _as_kv(self, buffer: Tensor, count: int, layer: LayerSpec) -> Tensor:
        """View a staging buffer as [count, 2, kv_heads, head_size]."""
        dtype = self._pool.spec.dtype
        return buffer[: count * token_bytes(layer, dtype)].view(dtype).view(count, 2, layer.kv_heads, layer.head_size)

    def _views(self, layer: int, start: int, stop: int) -> list[Tensor]:
        """Return one layer's bytes for these positions, and allocate them if they are new."""
        start -= self.start
        stop -= self.start
        unit = self._token_bytes[layer]
        while len(self._segments) * SEGMENT < stop:
            sizes = [SEGMENT * size for size in self._token_bytes.values()]
            segment = devices.pinned(sum(sizes), self._pool.spec.device)
            self._segments.append(dict(zip(self._token_bytes, segment.split(sizes), strict=True)))
        return [
            self._segments[at // SEGMENT][layer][max(start - at, 0) * unit : (stop - at) * unit]
            for at in range(start // SEGMENT * SEGMENT, stop, SEGMENT)
        ]


def _first_query_past(layer: LayerSpec, position: int) -> int | None:
    """Return the first query that no longer sees a position, or None for a full-attention layer."""
    if layer.chunk:
        return (position // layer.chunk + 1) * layer.chunk
    return position + layer.window if layer.window else None
