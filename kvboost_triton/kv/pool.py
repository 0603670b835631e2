"""The pages that hold every layer's keys and values on the device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.backend.registry import Ops
from kvboost_triton.batch import SHORT_ROWS, Ints, PagedBatch, slots_of
from kvboost_triton.kv.groups import Group, layout_of, make_groups, token_bytes
from kvboost_triton.kv.spec import DeferredRope, LayerSpec, ModelSpec
from kvboost_triton.kv.staging import Staging
from kvboost_triton.kv.states import StatePool
from kvboost_triton.kv.window_pages import Sizes, WindowLayout
from kvboost_triton.recurrence import StateBatch


@dataclass(frozen=True)
class WindowedBatch(PagedBatch):
    """A batch, and the same once more for the layers that are kept in frames."""

    framed: PagedBatch
    window_slots: Tensor  # [rows] int32


def _in_frames(batch: PagedBatch) -> tuple[PagedBatch, Tensor]:
    assert isinstance(batch, WindowedBatch)
    return batch.framed, batch.window_slots


class KVPool:
    """Owns the pages' memory and the staging buffers. It starts with no pages.

    Other packages name a token's place by its slot, `page * page_size + offset`, and know no more of the layout.
    Given the `chunk_size` of a cache that hands out frames, it keeps the layers with a window in those.
    """

    def __init__(self, spec: ModelSpec, ops: Ops, page_size: int, bits: int, chunk_size: int = 0) -> None:
        self.spec = spec
        self.ops = ops
        self.page_size = page_size
        self._chunk_size = chunk_size
        self.upload = functools.partial(devices.upload, device=spec.device)
        layout = layout_of(spec.stored_layers, spec.dtype, bits)
        self.states = StatePool(spec, layout.row_bytes)
        self.layout = layout._replace(state_rows=self.states.rows)
        self.page_bytes = page_size * self.layout.row_bytes
        self.staging = Staging(spec.device, max(self.page_bytes, self.layout.block_bytes))
        self._shares_kv = [layer.source is not None for layer in spec.layers]
        self.resize(0)

    def resize(self, blocks: int) -> None:
        """Start again with the bytes of so many pages for all layers. The host takes memory only as it is written."""
        self.groups: list[Group] = []  # the old pages go first
        self._homes: list[tuple[Group, tuple[Tensor, ...]]] = []
        self.size, self.split = blocks, self._split(blocks)
        pages, frames = self.split[:2] if self.split else (blocks, 0)
        self.window_page_of = np.full(pages if frames else 0, -1, dtype=np.int32)  # by page. The cache writes it
        self.groups = make_groups(self.spec, pages, frames, self.page_size, self.layout.bits)
        homes = {
            layer.number: (group, planes.unbind())
            for group in self.groups
            for layer, planes in zip(group.layers, group.pages, strict=True)
        }
        self._homes = [homes[layer.number if layer.source is None else layer.source] for layer in self.spec.layers]

    def close(self) -> None:
        self.resize(0)
        self.states.resize(0, 0)
        self.staging.close()

    def planes(self, layer: LayerSpec) -> tuple[Tensor, ...]:
        """A layer's keys and its values, each [pages, page_size, kv_heads, head_size]."""
        return self._homes[layer.number][1]

    def group_of(self, layer: LayerSpec) -> Group:
        return self._homes[layer.number][0]

    def frames_of(self, pages: Sequence[int] | Ints) -> Ints:
        """A page table for the layers in frames. No query looks into a page that has none, so any may stand for it."""
        return np.maximum(self.window_page_of[np.asarray(pages)], 0)

    def slots_in(self, group: Group, slots: Ints) -> Ints:
        """Where slots are in a group. They are negative where they were, and where the page has no frame."""
        return self.window_slots(slots) if group.framed else slots

    def window_slots(self, slots: Ints) -> Ints:
        frames = np.where(slots < 0, -1, self.window_page_of[slots // self.page_size])
        return np.where(frames < 0, -1, frames * self.page_size + slots % self.page_size).astype(np.int32)

    def batch(
        self, positions: Sequence[Ints], tables: Sequence[Sequence[int] | Ints], by_slot: bool = False
    ) -> PagedBatch:
        """Describe a step. `by_slot`, the tables list single slots, and so can leave any token out."""
        short_rows = 0 if by_slot else SHORT_ROWS  # so that one compiled kernel serves every probe
        batch = PagedBatch.pack(positions, tables, self.upload, short_rows)
        if not self.split:
            return batch
        frames = [self.window_slots(np.asarray(one)).clip(0) if by_slot else self.frames_of(one) for one in tables]
        slots = [slots_of(*pair, 1 if by_slot else self.page_size) for pair in zip(frames, positions, strict=True)]
        framed = PagedBatch.pack(positions, frames, self.upload, short_rows)
        return WindowedBatch(**vars(batch), framed=framed, window_slots=self.upload(np.concatenate(slots)))

    def attend(
        self,
        layer: LayerSpec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        turn: DeferredRope | None = None,
        *,
        batch: PagedBatch,
        slots: Tensor,
    ) -> Tensor:
        """Write k and v to their slots, and then attend. With `turn`, q and k have yet to go through RoPE."""
        group, planes = self._homes[layer.number]
        if group.framed:
            batch, slots = _in_frames(batch)
        if turn:
            q = self.ops.rope_write(q, k, v, turn.cos, turn.sin, *planes, slots, turn.norms)
        elif not self._shares_kv[layer.number]:
            self.ops.kv_write(k, v, *planes, slots)
        return self.ops.paged_attention(q, *planes, batch, sinks=layer.sinks, **layer.options)[0]

    def recur(self, batch: StateBatch, number: int, operation: str, *arguments: Any, **options: Any) -> Tensor:
        """Run the model's `number`th recurrent operation on its states."""
        return getattr(self.ops, operation)(*arguments, self.states.layers[number], batch, **options)

    def attend_with_lse(
        self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, slots: Tensor, by_slot: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Like `attend`, and also returns the log of each row's softmax sum, which `attention_mass` needs."""
        planes = self._slot_planes(layer) if by_slot else self.planes(layer)
        if self.group_of(layer).framed:
            batch, slots = _in_frames(batch)
        if not self._shares_kv[layer.number]:
            self.ops.kv_write(k, v, *planes, slots)
        out, lse = self.ops.paged_attention(q, *planes, batch, return_lse=True, sinks=layer.sinks, **layer.options)
        assert lse is not None
        return out, lse

    def attention_mass(self, layer: LayerSpec, q: Tensor, lse: Tensor, batch: PagedBatch) -> Tensor:
        """[kv_heads, slots]: the attention that each slot in the batch's table gets from these queries."""
        if self.group_of(layer).framed:
            batch, _ = _in_frames(batch)
        k, v = self._slot_planes(layer)
        return self.ops.attention_mass(q, k, lse, batch, v=v, **layer.options)

    def deviation(self, layer: LayerSpec, v: Tensor, slots: Ints, cosine: bool = False) -> Tensor:
        """[rows]: how far each row of values is from the one stored in its slot."""
        group, (_, values) = self._homes[layer.number]
        return self.ops.deviation(v, values, self.upload(self.slots_in(group, slots)), cosine=cosine)

    def copy(self, read: Ints, write: Ints, shifts: Ints | None = None, long_rope: bool = False) -> None:
        """Copy tokens from slot to slot in every layer, with their keys turned on by `shifts` positions."""
        for group in self.groups:
            table = np.stack(
                [self.slots_in(group, read), self.slots_in(group, write), *([] if shifts is None else [shifts])]
            )
            source, target, *distances = self.upload(table)
            rotation = group.frequencies[long_rope].rotation(*distances) if distances else None
            self.ops.paged_gather(group.pages, source, group.pages, target, rotation)

    def _split(self, blocks: int) -> WindowLayout | None:
        spec = self.spec
        reaches = [(layer, reach) for layer in spec.stored_layers if (reach := spec.window_of(layer))]
        reach = max((reach for _, reach in reaches), default=0) if self._chunk_size else 0
        framed = self.page_size * sum(token_bytes(layer, spec.dtype) for layer, _ in reaches)
        return WindowLayout.of(
            blocks,
            Sizes(self.page_size, self._chunk_size, spec.context_length, reach, self.page_bytes - framed, framed),
        )

    def _slot_planes(self, layer: LayerSpec) -> list[Tensor]:
        return [plane.flatten(0, 1)[:, None] for plane in self.planes(layer)]
