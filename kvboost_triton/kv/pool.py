"""The pages that hold every layer's keys and values on the device."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints, PagedBatch
from kvboost_triton.kv.spec import LayerSpec, ModelSpec
from kvboost_triton.kv.staging import Staging
from kvboost_triton.ops import Ops
from kvboost_triton.packing import Layout, Record
from kvboost_triton.rotation import Frequencies


class KVPool:
    """Owns the pages' memory and the staging buffers. It starts with no pages.

    Other packages name a token's place by its slot, `page * page_size + offset`, and know no more of the layout.
    """

    def __init__(self, spec: ModelSpec, ops: Ops, page_size: int, bits: int) -> None:
        self.spec, self.ops, self.page_size = spec, ops, page_size
        self.upload = functools.partial(devices.upload, device=spec.device)
        self.frequencies = {regime: Frequencies(list(table), self.upload) for regime, table in spec.frequencies.items()}
        heads, head_size = len(spec.layers) * spec.layers[0].kv_heads, spec.layers[0].head_size
        row_bytes = 2 * heads * head_size * spec.dtype.itemsize
        self.layout = Layout(bits, row_bytes, heads * Record.of(head_size, bits).size)
        self.page_bytes = page_size * row_bytes
        least_bytes = max(self.page_bytes, self.layout.block_bytes)
        self.staging = Staging(spec.device, least_bytes, self.page_bytes // len(spec.layers))
        self.resize(0)

    @property
    def size(self) -> int:
        """The number of pages."""
        return self.pages.shape[2]

    def resize(self, pages: int) -> None:
        """Replace the pages with so many empty ones. On the host, memory is only taken as they get written."""
        spec, layer = self.spec, self.spec.layers[0]
        shape = len(spec.layers), 2, pages, self.page_size, layer.kv_heads, layer.head_size
        self.pages, self._planes = torch.empty(0, 0, 0), []  # the old ones go first
        with torch.inference_mode(False):
            self.pages = torch.empty(shape, dtype=spec.dtype, device=spec.device)
        self._planes = [planes.unbind() for planes in self.pages]

    def close(self) -> None:
        self.resize(0)
        self.staging.close()

    def planes(self, layer: LayerSpec) -> tuple[Tensor, ...]:
        """A layer's keys and its values, each [pages, page_size, kv_heads, head_size]."""
        return self._planes[layer.number]

    def attend(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, *angles: Tensor, batch: PagedBatch, slots: Tensor
    ) -> Tensor:
        """Write k and v to their slots, and then attend. With `angles`, a cosine and a sine, RoPE is applied first."""
        planes = self._planes[layer.number]
        if angles:
            q = self.ops.rope_write(q, k, v, *angles, *planes, slots)
        else:
            self.ops.kv_write(k, v, *planes, slots)
        return self.ops.paged_attention(q, *planes, batch, **layer.options)[0]

    def attend_with_lse(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Like `attend`, and also returns the log of each row's softmax sum, which `attention_mass` needs."""
        self.ops.kv_write(k, v, *self._planes[layer.number], slots)
        out, lse = self.ops.paged_attention(q, *self._planes[layer.number], batch, return_lse=True, **layer.options)
        assert lse is not None
        return out, lse

    def attend_by_slot(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, slots: Tensor, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Like `attend`, for a batch whose page table lists single slots, and so can leave any token out."""
        planes = self._slot_planes(layer)
        self.ops.kv_write(k, v, *planes, slots)
        return self.ops.paged_attention(q, *planes, batch, return_lse=return_lse, **layer.options)

    def attention_mass(self, layer: LayerSpec, q: Tensor, lse: Tensor, batch: PagedBatch) -> Tensor:
        """[kv_heads, slots]: the attention that each slot in the batch's table gets from these queries."""
        return self.ops.attention_mass(q, self._slot_planes(layer)[0], lse, batch, **layer.options)

    def deviation(self, layer: LayerSpec, v: Tensor, slots: Tensor, cosine: bool = False) -> Tensor:
        """[rows]: how far each row of values is from the one stored in its slot."""
        return self.ops.deviation(v, self._planes[layer.number][1], slots, cosine=cosine)

    def copy(self, read: Ints, write: Ints, shifts: Ints | None = None, long_rope: bool = False) -> None:
        """Copy tokens from slot to slot in every layer, with their keys turned on by `shifts` positions."""
        source, target, *distances = self.upload(np.stack([read, write] if shifts is None else [read, write, shifts]))
        rotation = self.frequencies[long_rope].rotation(*distances) if distances else None
        self.ops.paged_gather(self.pages, source, self.pages, target, rotation)

    def as_rows(self, buffer: Tensor, count: int, layers: int | None = None) -> tuple[Tensor, Tensor]:
        """View bytes that hold one token after another as pages and slots, for the paged gather."""
        shape = torch.Size((count, 1, layers or len(self.pages), 2, *self.pages.shape[4:]))
        rows = buffer[: shape.numel() * self.pages.itemsize].view(self.pages.dtype).view(shape)
        return rows.permute(2, 3, 0, 1, 4, 5), torch.arange(count, dtype=torch.int32, device=self.spec.device)

    def _slot_planes(self, layer: LayerSpec) -> list[Tensor]:
        return [plane.flatten(0, 1)[:, None] for plane in self._planes[layer.number]]
