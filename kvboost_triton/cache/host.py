"""Keeps chunks in host memory when they leave the pool."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from kvboost_triton.cache.arena import Arena, Run
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.eviction import EvictionOrder
from kvboost_triton.cache.tier import outgoing, packed_size, unquantised_tokens
from kvboost_triton.kv.packed import ChunkTransfer, PackedChunk
from kvboost_triton.kv.transfer import Transfer
from kvboost_triton.log import WarnOnce
from kvboost_triton.options import EngineOptions


class HostTier:
    """A `Tier` in pinned memory. Only the copy stream touches the bytes, in order, so reusing them needs no wait."""

    name = "host"
    keeps_orphans = False

    def __init__(self, options: EngineOptions, transfer: Transfer) -> None:
        self.arena = Arena(options.host_bytes, transfer.device)
        self.wanted: Collection[Chunk] = ()  # about to be read, and so not to be evicted
        self._transfer = transfer
        self._page_size = options.block_size
        self._copies: dict[Chunk, tuple[list[Run], int]] = {}  # each with its number of unquantised tokens
        self._uncommitted: dict[Chunk, ChunkTransfer] = {}
        self._order = EvictionOrder(options.recency_window_chunks)
        self._warn_once = WarnOnce()

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._copies

    def __len__(self) -> int:
        return len(self._copies)

    def put(self, chunk: Chunk) -> Chunk | None:
        layout = self._transfer.layout
        size = packed_size(chunk, layout)
        if chunk in self or size > self.arena.capacity:
            return None
        if self.arena.used + size > self.arena.capacity:
            return None if chunk.is_superseded else self.evict()
        try:
            runs = self.arena.allocate(size)
        except OSError as error:
            self._warn_once("memory", f"the host has no memory for more of the cache: {error}")
            return None
        self._copies[chunk] = (runs, unquantised_tokens(chunk, layout))
        self._uncommitted[chunk] = outgoing(chunk, self._packed(chunk), self._page_size)
        self._order.use(chunk)
        return None

    def commit(self) -> list[Chunk]:
        copies = self._uncommitted
        self._uncommitted = {}
        try:
            if copies:
                self._transfer.save(list(copies.values()))
        except RuntimeError as error:
            self._warn_once("copy", f"cached KV could not be copied to the host, and is lost: {error}")
            for chunk in copies:
                self.drop(chunk, erase=True)
            return list(copies)
        return []

    def read(self, chunks: Sequence[Chunk]) -> list[PackedChunk]:
        return [self._packed(chunk) for chunk in chunks]

    def touch(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if chunk in self._copies:
                self._order.use(chunk)

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        if chunk in self:
            runs, _ = self._copies.pop(chunk)
            self.arena.free(runs)
            self._uncommitted.pop(chunk, None)
            self._order.forget(chunk)

    def evict(self) -> Chunk | None:
        """Evict one chunk and return it. Return None if all that could go is `wanted`."""
        victim = self._order.victim(lambda chunk: chunk not in self.wanted)
        if victim in self.wanted:
            return None
        self.drop(victim, erase=True)
        return victim

    def _packed(self, chunk: Chunk) -> PackedChunk:
        runs, unquantised = self._copies[chunk]
        return PackedChunk(self.arena.views(runs), unquantised)
