"""Packs chunks out of the pool into host memory, and back. Many chunks share each launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints, slots_of
from kvboost_triton.kv.groups import as_pages
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.packing import GROUP, ChunkTransfer, Layout, cut
from kvboost_triton.rotation import Rotation


class _Gathered:
    """Rows or blocks of many parcels, one after another."""

    def __init__(self) -> None:
        self.views: list[Tensor] = []
        self._slots: list[Ints] = []
        self._cos_sin: list[Ints] = []

    def add(self, views: list[Tensor], slots: Ints, cos_sin: Ints) -> None:
        self.views += views
        self._slots.append(slots)
        self._cos_sin.append(cos_sin)

    def table(self) -> Ints:
        """[2, tokens]: each token's slot, and the positions by which its keys turn."""
        return np.stack([np.concatenate(self._slots), np.concatenate(self._cos_sin)]).astype(np.int32)


class Upgrade(Protocol):
    """Converts stored chunks of another layout."""

    layout: Layout | None

    def convert(self, chunk_transfer: ChunkTransfer) -> ChunkTransfer: ...


class Transfer:
    """The tiers' `Carrier`."""

    def __init__(
        self,
        pool: KVPool,
        upgrade: Upgrade | None = None,
        identity_held_until: Callable[[float], bool] = lambda _: True,
    ) -> None:
        self.identity_held_until = identity_held_until
        self._pool = pool
        self._upgrade = upgrade
        self.device = pool.spec.device
        self.layout = pool.layout._replace(expanded=upgrade.layout if upgrade else None)
        self._undoes_rope = pool.spec.undoes_rope

    def save(self, chunk_transfers: Sequence[ChunkTransfer]) -> devices.Event:
        """Start copying parcels out. Their pages may be reused at once, and their bytes read after `wait`."""
        try:
            self._carry(chunk_transfers, outward=True)
        except torch.OutOfMemoryError:
            devices.release_cached(self.device)
            self._carry(chunk_transfers, outward=True)
        return self._pool.staging.streams.copied()

    def wait(self, event: devices.Event) -> None:
        self._pool.staging.streams.host_waits(event)

    def load(self, chunk_transfers: Sequence[ChunkTransfer]) -> None:
        if upgrade := self._upgrade:
            chunk_transfers = [
                upgrade.convert(chunk_transfer) if chunk_transfer.packed.expanded_tokens else chunk_transfer
                for chunk_transfer in chunk_transfers
            ]
        self._carry(chunk_transfers, outward=False)

    def copy_state(self, slot: int, pages: Sequence[int], *, to_pages: bool) -> None:
        """Exchange a slot's recurrent state with pages, which take its bytes as if they were tokens' KV."""
        pool = self._pool
        rows = np.arange(self.layout.state_rows, dtype=np.int32)
        self._exchange(pool.states.bytes_of(slot), slots_of(pages, rows, pool.page_size), rows * 0, False, not to_pages)

    def _carry(self, chunk_transfers: Sequence[ChunkTransfer], outward: bool) -> None:
        for long_rope in self._pool.spec.frequencies:
            rows, blocks = self._gather(
                [one for one in chunk_transfers if one.long_rope == long_rope and one.state_slot is None]
            )
            if rows.views:
                self._carry_rows(rows, long_rope, outward)
            if blocks.views:
                self._carry_blocks(blocks, long_rope, outward)
        for chunk_transfer in chunk_transfers:
            if chunk_transfer.state_slot is not None:
                self._carry_state(
                    chunk_transfer.packed.views, self._pool.states.bytes_of(chunk_transfer.state_slot), outward
                )

    def _carry_state(self, views: list[Tensor], state: Tensor, outward: bool) -> None:
        staging = self._pool.staging
        for buffer, part in (staging.outward if outward else staging.inward)(views, 1):
            staged = buffer[: part.stop - part.start]
            staged.copy_(state[part]) if outward else state[part].copy_(staged)

    def _carry_rows(self, rows: _Gathered, long_rope: bool, outward: bool) -> None:
        staging = self._pool.staging
        (slots, shifts) = rows.table()
        for buffer, tokens in (staging.outward if outward else staging.inward)(rows.views, self.layout.row_bytes):
            self._exchange(buffer, slots[tokens], shifts[tokens], long_rope, outward)

    def _exchange(self, buffer: Tensor, all_slots: Ints, shifts: Ints, long_rope: bool, outward: bool) -> None:
        """Copy between rows on the device and their slots."""
        pool = self._pool
        count = len(all_slots)
        for group in pool.groups:
            slots = pool.slots_in(group, all_slots)
            if not len(wanted := np.flatnonzero(slots >= 0)):  # they are all behind the window
                continue
            staged, paged, cos_sin = pool.upload(np.stack([wanted, slots[wanted], shifts[wanted]], dtype=np.int32))
            if outward:
                group.rows.write(buffer, count, functools.partial(self._gather_rows, group.pages, paged, staged))
            else:
                rotation = group.frequencies[long_rope].rotation(cos_sin) if shifts.any() else None
                source = as_pages(group.rows.read(buffer, count), group.pages)
                pool.ops.paged_gather(source, staged, group.pages, paged, rotation)

    def _gather_rows(self, pages: Tensor, paged: Tensor, staged: Tensor, rows: Tensor) -> None:
        self._pool.ops.paged_gather(pages, paged, as_pages(rows, pages), staged)

    def _carry_blocks(self, blocks: _Gathered, long_rope: bool, outward: bool) -> None:
        pool = self._pool
        (all_slots, all_cos_sin) = blocks.table().reshape(2, -1, GROUP)
        stage = pool.staging.outward if outward else pool.staging.inward
        for buffer, staged in stage(blocks.views, self.layout.block_bytes):
            count = staged.stop - staged.start
            cos_sin = all_cos_sin[staged].ravel() * (-1 if outward else 1)
            for group in pool.groups:
                slots, distances = pool.upload(np.stack([pool.slots_in(group, all_slots[staged].ravel()), cos_sin]))
                rotation = group.frequencies[long_rope].rotation(distances)
                convert = functools.partial(self._convert_blocks, outward, group.pages, slots, rotation)
                if outward:
                    group.blocks.write(buffer, count, convert)
                else:
                    convert(group.blocks.read(buffer, count))

    def _convert_blocks(self, outward: bool, pages: Tensor, slots: Tensor, rotation: Rotation, blocks: Tensor) -> None:
        ops = self._pool.ops
        packed = blocks.view(len(slots) // GROUP, len(pages), pages.shape[4], -1)
        if outward:
            ops.quantise(pages, slots, packed, rotation, self.layout.bits)
        else:
            ops.dequantise(packed, pages, slots, rotation, self.layout.bits)

    def _gather(self, chunk_transfers: list[ChunkTransfer]) -> tuple[_Gathered, _Gathered]:
        """The whole rows and the quantised blocks that hold the wanted tokens, which are neighbours in each parcel."""
        rows = _Gathered()
        blocks = _Gathered()
        (_, row_bytes, block_bytes, *_) = self.layout
        for (views, unquantised_tokens, _), slots, position, _, shift, _ in chunk_transfers:
            wanted = np.flatnonzero(slots >= 0)
            low = int(wanted[0])
            high = int(wanted[-1]) + 1
            if low < (stop := min(unquantised_tokens, high)):
                rows.add(cut(views, low * row_bytes, stop * row_bytes), slots[low:stop], np.full(stop - low, shift))
            if high > unquantised_tokens:
                first = max(low - unquantised_tokens, 0) // GROUP
                end = -(-(high - unquantised_tokens) // GROUP)
                tokens = np.arange(unquantised_tokens + first * GROUP, unquantised_tokens + end * GROUP, dtype=np.int32)
                pieces = cut(
                    views,
                    unquantised_tokens * row_bytes + first * block_bytes,
                    unquantised_tokens * row_bytes + end * block_bytes,
                )
                # RoPE would smear a channel's range across the tokens, so where it can be it is undone.
                cos_sin = position + tokens if self._undoes_rope else np.full_like(tokens, shift)
                blocks.add(pieces, np.where(tokens < high, slots[np.minimum(tokens, high - 1)], -1), cos_sin)
        return rows, blocks
