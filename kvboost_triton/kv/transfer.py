"""Packs chunks out of the pool into host memory, and back. Many chunks share each launch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.packing import GROUP, Parcel, cut


class _Run:
    """Rows or blocks of many parcels, one after another."""

    def __init__(self) -> None:
        self.views: list[Tensor] = []
        self._slots: list[Ints] = []
        self._turns: list[Ints] = []

    def add(self, views: list[Tensor], slots: Ints, turns: Ints) -> None:
        self.views += views
        self._slots.append(slots)
        self._turns.append(turns)

    def table(self) -> Ints:
        """[2, tokens]: each token's slot, and the positions by which its keys turn."""
        return np.stack([np.concatenate(self._slots), np.concatenate(self._turns)]).astype(np.int32)


class Transfer:
    def __init__(self, model: PagedModel) -> None:
        self._model, self.layout, self.device = model, model.layout, model.device

    def save(self, parcels: Sequence[Parcel]) -> devices.Event:
        """The pages may be reused at once. The host may read the bytes after `wait` for the event."""
        try:
            self._carry(parcels, outward=True)
        except torch.OutOfMemoryError:
            devices.release_cached(self.device)
            self._carry(parcels, outward=True)
        return self._model.staging.streams.copied()

    def wait(self, event: devices.Event) -> None:
        self._model.staging.streams.host_waits(event)

    def load(self, parcels: Sequence[Parcel]) -> None:
        self._carry(parcels, outward=False)

    def _carry(self, parcels: Sequence[Parcel], outward: bool) -> None:
        model, layout = self._model, self.layout
        stage = model.staging.outward if outward else model.staging.inward
        for long_rope, frequencies in model.frequencies.items():
            rows, blocks = self._runs([parcel for parcel in parcels if parcel.long_rope == long_rope])
            if rows.views:
                table = rows.table()
                slots, shifts = model.upload(table)
                for buffer, own in stage(rows.views, layout.row_bytes):
                    staged, counted = model.as_rows(buffer, own.stop - own.start)
                    if outward:
                        model.ops.paged_gather(model.pool, slots[own], staged, counted)
                    else:
                        rotation = frequencies.rotation(shifts[own]) if table[1, own].any() else None
                        model.ops.paged_gather(staged, counted, model.pool, slots[own], rotation)
            if blocks.views:
                slots, positions = model.upload(blocks.table()).unflatten(1, (-1, GROUP))
                for buffer, own in stage(blocks.views, layout.block_bytes):
                    count, own_slots = own.stop - own.start, slots[own].flatten()
                    packed = buffer[: count * layout.block_bytes].view(count, len(model.layers), model.kv_heads, -1)
                    # RoPE would smear a channel's range across the tokens, so keys are packed as at position 0.
                    rotation = frequencies.rotation(positions[own].flatten() * (-1 if outward else 1))
                    if outward:
                        model.ops.quantise(model.pool, own_slots, packed, rotation, layout.bits)
                    else:
                        model.ops.dequantise(packed, model.pool, own_slots, rotation, layout.bits)

    def _runs(self, parcels: list[Parcel]) -> tuple[_Run, _Run]:
        """The whole rows and the quantised blocks that hold the wanted tokens, which are neighbours in each parcel."""
        rows, blocks, (_, row_bytes, block_bytes) = _Run(), _Run(), self.layout
        for (views, whole), slots, position, _, shift in parcels:
            wanted = np.flatnonzero(slots >= 0)
            low, high = int(wanted[0]), int(wanted[-1]) + 1
            if low < (stop := min(whole, high)):
                own = slots[low:stop]
                rows.add(cut(views, low * row_bytes, stop * row_bytes), own, np.full_like(own, shift))
            if high > whole:
                first, end = max(low - whole, 0) // GROUP, -(-(high - whole) // GROUP)
                tokens = np.arange(whole + first * GROUP, whole + end * GROUP, dtype=np.int32)
                own_views = cut(views, whole * row_bytes + first * block_bytes, whole * row_bytes + end * block_bytes)
                blocks.add(
                    own_views, np.where(tokens < high, slots[np.minimum(tokens, high - 1)], -1), position + tokens
                )
        return rows, blocks
