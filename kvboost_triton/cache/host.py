"""The tier in host memory. It takes chunks as they leave the pool."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from kvboost_triton.cache.arena import Arena, Run
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.eviction import EvictionOrder
from kvboost_triton.cache.tier import Carrier, outgoing, packed_size, whole_tokens
from kvboost_triton.log import WarnOnce
from kvboost_triton.options import EngineOptions
from kvboost_triton.packing import ChunkTransfer, PackedChunk


class HostTier:
    """Keeps chunks in an arena. Only the copy stream touches the bytes, in order, so reusing them needs no wait."""

    name = "host"

    def __init__(self, capacity: int, options: EngineOptions, carrier: Carrier, lost: Callable[[Chunk], None]) -> None:
        self.arena = Arena(capacity, carrier.device)
        self.wanted: Collection[Chunk] = ()  # about to be read, and so not to be evicted
        self._carrier = carrier
        self._lost = lost
        self._page_size = options.block_size
        self._copies: dict[Chunk, tuple[list[Run], int]] = {}  # each with its number of whole tokens
        self._leaving: dict[Chunk, ChunkTransfer] = {}
        self._order = EvictionOrder(options.recency_window_chunks)
        self._warn_once = WarnOnce()

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._copies

    def __len__(self) -> int:
        return len(self._copies)

    def put(self, chunk: Chunk) -> None:
        whole = whole_tokens(chunk, self._carrier.layout)
        size = packed_size(chunk, self._carrier.layout)
        if chunk in self or not chunk.resident or size > self.arena.capacity:
            return
        while self.arena.used + size > self.arena.capacity:
            if chunk.is_superseded or not self.evict() or not chunk.resident:  # it may have gone with an ancestor
                return
        try:
            self._copies[chunk] = self.arena.allocate(size), whole
        except OSError as error:
            self._warn_once("memory", f"the host has no memory for more of the cache: {error}")
            return
        self._leaving[chunk] = outgoing(chunk, self._packed(chunk), self._page_size)
        self._order.use(chunk)

    def commit(self) -> None:
        leaving = self._leaving
        self._leaving = {}
        try:
            if leaving:
                self._carrier.save(list(leaving.values()))
        except RuntimeError as error:
            self._warn_once("copy", f"cached text could not be copied to the host, and is lost: {error}")
            for chunk in leaving:
                self._give_up(chunk)

    def read(self, chunks: Sequence[Chunk]) -> list[PackedChunk]:
        return [self._packed(chunk) for chunk in chunks]

    def touch(self, chunks: Sequence[Chunk]) -> None:
        for chunk in filter(self._copies.__contains__, chunks):
            self._order.use(chunk)

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        if chunk in self:
            self.arena.free(self._copies.pop(chunk)[0])
            self._leaving.pop(chunk, None)
            self._order.forget(chunk)

    def evict(self) -> bool:
        """Give up one chunk. False if all that could go is wanted."""
        victim = self._order.victim(lambda chunk: chunk not in self.wanted)
        if victim in self.wanted:
            return False
        self._give_up(victim)
        return True

    def _give_up(self, chunk: Chunk) -> None:
        self.drop(chunk, erase=True)
        self._lost(chunk)

    def _packed(self, chunk: Chunk) -> PackedChunk:
        runs, whole = self._copies[chunk]
        return PackedChunk(self.arena.views(runs), whole)
