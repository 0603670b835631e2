"""The part of a context that does not fit the pool: full-precision KV in host memory, attended to in pieces."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints, PagedBatch
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import Attend, LayerSpec

SEGMENT = 512  # host memory is taken for so many tokens at a time


class Overflow:
    """The KV of one sequence's positions from `start` on."""

    def __init__(self, pool: KVPool, start: int) -> None:
        self.start, self._pool = start, pool
        self._unit = pool.layout.row_bytes // len(pool.spec.layers)  # one token's key and value in one layer
        self._segments: list[Tensor] = []  # each [layers, SEGMENT * unit] bytes

    def copy(self, position: int, slots: Ints, *, to_pool: bool) -> None:
        """Exchange the tokens from `position` on with slots of the pool."""
        pool = self._pool
        stage, on_device = pool.staging.inward if to_pool else pool.staging.outward, pool.upload(slots)
        for layer, planes in enumerate(pool.pages.split(1)):
            for buffer, tokens in stage(self._views(layer, position, position + len(slots)), self._unit):
                staged, paged = pool.as_rows(buffer, tokens.stop - tokens.start, layers=1), (planes, on_device[tokens])
                source, target = (staged, paged) if to_pool else (paged, staged)
                pool.ops.paged_gather(*source, *target)

    def attention(self, positions: Ints, pages: Sequence[int]) -> Attend:
        """Attention for consecutive positions that lie in the overflow: first to `pages`, and then to this."""
        pool, first, end = self._pool, int(positions[0]), int(positions[-1]) + 1
        batches: dict[tuple[int, ...], PagedBatch] = {}

        def attend(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            total = q.new_zeros(q.shape, dtype=torch.float32)
            total_lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

            def absorb(kv: tuple[Tensor, ...], start: int, stop: int, table: Sequence[int]) -> None:
                """Merge in the attention to positions [start, stop), by log-sum-exp."""
                low, high = max(first, start), min(end, stop + layer.window - 1) if layer.window else end
                if low >= high:
                    return
                if (key := (start, stop, high)) not in batches:
                    offsets = np.arange(low, high, dtype=np.int32) - start
                    batches[key] = PagedBatch.build([offsets], [table], pool.upload)
                rows = slice(low - first, high - first)
                options = {"length": stop - start, "return_lse": True, **layer.options}
                out, lse = pool.ops.paged_attention(q[rows], *kv, batches[key], **options)
                assert lse is not None
                total[rows].lerp_(out.float(), torch.sigmoid(lse - total_lse[rows])[..., None])
                total_lse[rows] = torch.logaddexp(total_lse[rows], lse)

            def absorb_staged(buffer: Tensor, start: int, tokens: slice) -> None:
                count = -(-(tokens.stop - tokens.start) // pool.page_size)
                kv = self._tokens(buffer, count * pool.page_size, layer).unflatten(0, (count, -1)).unbind(2)
                absorb(kv, start + tokens.start, start + tokens.stop, range(count))

            if self.start:
                absorb(pool.planes(layer), 0, self.start, pages)
            oldest = max(self.start, first - layer.window + 1) if layer.window else self.start
            for buffer, tokens in pool.staging.inward(self._views(layer.number, oldest, first), self._unit):
                absorb_staged(buffer, oldest, tokens)
            for buffer, tokens in pool.staging.outward(self._views(layer.number, first, end), self._unit):
                torch.stack([k[tokens], v[tokens]], dim=1, out=self._tokens(buffer, tokens.stop - tokens.start, layer))
                absorb_staged(buffer, first, tokens)
            return total.to(q.dtype)

        return attend

    def _tokens(self, buffer: Tensor, count: int, layer: LayerSpec) -> Tensor:
        return buffer[: count * self._unit].view(self._pool.spec.dtype).view(count, 2, layer.kv_heads, layer.head_size)

    def _views(self, layer: int, start: int, stop: int) -> list[Tensor]:
        """One layer's bytes for these positions."""
        start, stop, spec = start - self.start, stop - self.start, self._pool.spec
        while len(self._segments) * SEGMENT < stop:
            segment = devices.pinned(len(spec.layers) * SEGMENT * self._unit, spec.device)
            self._segments.append(segment.view(len(spec.layers), -1))
        return [
            self._segments[at // SEGMENT][layer, max(start - at, 0) * self._unit : (stop - at) * self._unit]
            for at in range(start // SEGMENT * SEGMENT, stop, SEGMENT)
        ]
