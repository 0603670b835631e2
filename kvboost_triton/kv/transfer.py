"""Packs chunks out of the pool into host memory, and back. Many chunks share each launch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.packing import GROUP, Parcel, cut
from kvboost_triton.rotation import Frequencies


class _Gathered:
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
    """The tiers' `Carrier`."""

    def __init__(self, pool: KVPool) -> None:
        self._pool, self.layout, self.device = pool, pool.layout, pool.spec.device

    def save(self, parcels: Sequence[Parcel]) -> devices.Event:
        """Start copying parcels out. Their pages may be reused at once, and their bytes read after `wait`."""
        try:
            self._carry(parcels, outward=True)
        except torch.OutOfMemoryError:
            devices.release_cached(self.device)
            self._carry(parcels, outward=True)
        return self._pool.staging.streams.copied()

    def wait(self, event: devices.Event) -> None:
        self._pool.staging.streams.host_waits(event)

    def load(self, parcels: Sequence[Parcel]) -> None:
        self._carry(parcels, outward=False)

    def _carry(self, parcels: Sequence[Parcel], outward: bool) -> None:
        for long_rope, frequencies in self._pool.frequencies.items():
            rows, blocks = self._gather([parcel for parcel in parcels if parcel.long_rope == long_rope])
            if rows.views:
                self._carry_rows(rows, frequencies, outward)
            if blocks.views:
                self._carry_blocks(blocks, frequencies, outward)

    def _carry_rows(self, rows: _Gathered, frequencies: Frequencies, outward: bool) -> None:
        pool, table = self._pool, rows.table()
        stage, (slots, shifts) = pool.staging.outward if outward else pool.staging.inward, pool.upload(table)
        for buffer, tokens in stage(rows.views, self.layout.row_bytes):
            staged = pool.as_rows(buffer, tokens.stop - tokens.start)
            if outward:
                pool.ops.paged_gather(pool.pages, slots[tokens], *staged)
            else:
                rotation = frequencies.rotation(shifts[tokens]) if table[1, tokens].any() else None
                pool.ops.paged_gather(*staged, pool.pages, slots[tokens], rotation)

    def _carry_blocks(self, blocks: _Gathered, frequencies: Frequencies, outward: bool) -> None:
        pool, (bits, _, block_bytes) = self._pool, self.layout
        stage = pool.staging.outward if outward else pool.staging.inward
        slots, positions = pool.upload(blocks.table()).unflatten(1, (-1, GROUP))
        for buffer, staged in stage(blocks.views, block_bytes):
            count = staged.stop - staged.start
            packed = buffer[: count * block_bytes].view(count, len(pool.pages), pool.pages.shape[4], -1)
            # RoPE would smear a channel's range across the tokens, so keys are packed as at position 0.
            rotation = frequencies.rotation(positions[staged].flatten() * (-1 if outward else 1))
            if outward:
                pool.ops.quantise(pool.pages, slots[staged].flatten(), packed, rotation, bits)
            else:
                pool.ops.dequantise(packed, pool.pages, slots[staged].flatten(), rotation, bits)

    def _gather(self, parcels: list[Parcel]) -> tuple[_Gathered, _Gathered]:
        """The whole rows and the quantised blocks that hold the wanted tokens, which are neighbours in each parcel."""
        rows, blocks, (_, row_bytes, block_bytes) = _Gathered(), _Gathered(), self.layout
        for (views, whole), slots, position, _, shift in parcels:
            wanted = np.flatnonzero(slots >= 0)
            low, high = int(wanted[0]), int(wanted[-1]) + 1
            if low < (stop := min(whole, high)):
                rows.add(cut(views, low * row_bytes, stop * row_bytes), slots[low:stop], np.full(stop - low, shift))
            if high > whole:
                first, end = max(low - whole, 0) // GROUP, -(-(high - whole) // GROUP)
                tokens = np.arange(whole + first * GROUP, whole + end * GROUP, dtype=np.int32)
                pieces = cut(views, whole * row_bytes + first * block_bytes, whole * row_bytes + end * block_bytes)
                blocks.add(pieces, np.where(tokens < high, slots[np.minimum(tokens, high - 1)], -1), position + tokens)
        return rows, blocks
