"""The part of a context that does not fit the pool: full-precision KV in host memory, attended to in pieces."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints, PagedBatch
from kvboost_triton.layers.attention import Attend, Layer

if TYPE_CHECKING:
    from kvboost_triton.model.paged import PagedModel
    from kvboost_triton.model.step import Rows

SEGMENT = 512  # host memory is taken for so many tokens at a time


class Overflow:
    """The KV of one sequence's positions from `start` on."""

    def __init__(self, model: PagedModel, start: int) -> None:
        self.start, self._model = start, model
        self._unit = model.layout.row_bytes // len(model.layers)  # one token's key and value in one layer
        self._segments: list[Tensor] = []  # each [layers, SEGMENT * unit] bytes

    def copy(self, position: int, slots: Ints, *, to_pool: bool) -> None:
        """Exchange the tokens from `position` on with slots of the pool."""
        model = self._model
        stage, on_device = model.staging.inward if to_pool else model.staging.outward, model.upload(slots)
        for layer, planes in enumerate(model.pool.split(1)):
            for buffer, own in stage(self._views(layer, position, position + len(slots)), self._unit):
                ends = model.as_rows(buffer, own.stop - own.start, layers=1), (planes, on_device[own])
                model.ops.paged_gather(*ends[not to_pool], *ends[to_pool])

    def attention(self, rows: Rows) -> Attend:
        """For consecutive rows that lie in the overflow: each layer attends to the pool's part and then to this."""
        model, first, end = self._model, int(rows.positions[0]), int(rows.positions[-1]) + 1
        batches: dict[tuple[int, ...], PagedBatch] = {}

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            total = q.new_zeros(q.shape, dtype=torch.float32)
            total_lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)

            def absorb(kv: tuple[Tensor, ...], start: int, stop: int, table: Callable[[], Ints]) -> None:
                """Merge in the attention to positions [start, stop), by log-sum-exp."""
                low, high = max(first, start), min(end, stop + layer.window - 1) if layer.window else end
                if low >= high:
                    return
                if (key := (start, stop, high)) not in batches:
                    batches[key] = PagedBatch.build(
                        [np.arange(low, high, dtype=np.int32) - start], [table()], model.upload
                    )
                own = slice(low - first, high - first)
                options = {"length": stop - start, "return_lse": True, **layer.options}
                out, lse = model.ops.paged_attention(q[own], *kv, batches[key], **options)
                assert lse is not None
                total[own].lerp_(out.float(), torch.sigmoid(lse - total_lse[own])[..., None])
                total_lse[own] = torch.logaddexp(total_lse[own], lse)

            def absorb_staged(buffer: Tensor, start: int, own: slice) -> None:
                pages = -(-(own.stop - own.start) // model.page_size)
                kv = self._tokens(buffer, pages * model.page_size).unflatten(0, (pages, -1)).unbind(2)
                absorb(kv, start + own.start, start + own.stop, lambda: np.arange(pages, dtype=np.int32))

            if self.start:
                absorb(model.planes[layer.number], 0, self.start, lambda: np.array(rows.pages, dtype=np.int32))
            oldest = max(self.start, first - layer.window + 1) if layer.window else self.start
            for buffer, own in model.staging.inward(self._views(layer.number, oldest, first), self._unit):
                absorb_staged(buffer, oldest, own)
            for buffer, own in model.staging.outward(self._views(layer.number, first, end), self._unit):
                torch.stack([k[own], v[own]], dim=1, out=self._tokens(buffer, own.stop - own.start))
                absorb_staged(buffer, first, own)
            return total.to(q.dtype)

        return attend

    def _tokens(self, buffer: Tensor, count: int) -> Tensor:
        model = self._model
        return buffer[: count * self._unit].view(model.dtype).view(count, 2, model.kv_heads, model.head_size)

    def _views(self, layer: int, start: int, stop: int) -> list[Tensor]:
        """One layer's bytes for these positions."""
        start, stop, layers = start - self.start, stop - self.start, len(self._model.layers)
        while len(self._segments) * SEGMENT < stop:
            self._segments.append(devices.pinned(layers * SEGMENT * self._unit, self._model.device).view(layers, -1))
        return [
            self._segments[at // SEGMENT][layer, max(start - at, 0) * self._unit : (stop - at) * self._unit]
            for at in range(start // SEGMENT * SEGMENT, stop, SEGMENT)
        ]
