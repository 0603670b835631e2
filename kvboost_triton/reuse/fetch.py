"""Copies cached KV into a sequence's pages, from the pool or from whichever tier has it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvboost_triton.batch import Ints, slots_of
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.model.runner import Runner
from kvboost_triton.packing import Parcel

READ_BYTES = 256 << 20  # the most that is read from a tier at a time


class CacheChanged(Exception):
    """Something that was found has turned out to be gone. It has left the index, so look again."""


class ChunkSlice(NamedTuple):
    """Tokens [low, high) of a chunk, whose first token lines up with position `origin` of a sequence."""

    chunk: Chunk
    origin: int
    low: int
    high: int

    @property
    def shift(self) -> int:
        return self.origin - self.chunk.start

    def slots(self, pages: Sequence[int] | Ints, first: int, page_size: int) -> Ints:
        """Its tokens' slots, in pages that hold the chunk's first token at offset `first`."""
        return slots_of(pages, np.arange(first + self.low, first + self.high, dtype=np.int32), page_size)


class Fetcher:
    def __init__(self, runner: Runner, store: ChunkStore, counts: Counter[str]) -> None:
        self._runner, self._store, self._counts = runner, store, counts
        self.page_size = store.page_size

    def fetch(self, slices: Sequence[ChunkSlice], pages: Sequence[int], long_rope: bool, first_page: int = 0) -> None:
        """Copy slices to `pages`, which begin at `first_page`. Each is from its original, so roundings never add up."""
        if not slices:
            return
        if not all(part.chunk in self._store.index for part in slices):
            raise CacheChanged
        size, table = self.page_size, np.array(pages, dtype=np.int32)

        def targets(part: ChunkSlice) -> Ints:
            return part.slots(table, part.origin - first_page * size, size)

        if pooled := [part for part in slices if part.chunk.pages]:
            read = np.concatenate([part.slots(part.chunk.pages, part.chunk.start % size, size) for part in pooled])
            shifts = np.concatenate([np.full(part.high - part.low, part.shift, np.int32) for part in pooled])
            self._runner.copy(read, np.concatenate(list(map(targets, pooled))), shifts, long_rope)

        rest, hits = [part for part in slices if not part.chunk.pages], Counter[str]()
        for tier in self._store.tiers:
            held = [part for part in rest if part.chunk in tier]
            rest = [part for part in rest if part.chunk not in tier]
            for batch in self._batches(held):
                parcels = []
                for part, packed in zip(batch, tier.read([part.chunk for part in batch]), strict=True):
                    if packed:
                        slots = np.pad(targets(part), (part.low, 0), constant_values=-1)
                        parcels.append(Parcel(packed, slots, part.origin, long_rope, part.shift))
                self._store.carrier.load(parcels)
                hits[f"{tier.name}_hits"] += len(parcels)
        if hits.total() + len(pooled) < len(slices):  # only now, so that one pass finds all the damage
            raise CacheChanged
        self._counts.update(hits)

    def _batches(self, slices: list[ChunkSlice]) -> Iterator[list[ChunkSlice]]:
        step = max(1, READ_BYTES // (self._store.chunk_size * self._store.carrier.layout.row_bytes))
        return (slices[start : start + step] for start in range(0, len(slices), step))
