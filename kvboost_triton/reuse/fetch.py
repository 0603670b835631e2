"""Copies cached KV into a request's pages, from the pool or from whichever tier has it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvboost_triton.batch import Ints, slots_of
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.kv.transfer import Transfer
from kvboost_triton.model.runner import Runner
from kvboost_triton.packing import Parcel

READ_BYTES = 256 << 20  # the most that is read from a tier at a time


class CacheChanged(Exception):
    """Something that was found has turned out to be gone. It has left the index, so look again."""


class Piece(NamedTuple):
    """Tokens [low, high) of a chunk, whose first token lines up with position `origin` of a request."""

    chunk: Chunk
    origin: int
    low: int
    high: int


class Fetcher:
    def __init__(self, model: Runner, store: ChunkStore, transfer: Transfer, counts: Counter[str]) -> None:
        self._model, self._store, self._transfer, self._counts = model, store, transfer, counts

    def lossy(self, chunk: Chunk) -> int:
        """How many of its first tokens would come from a quantised copy."""
        return chunk.lossy if chunk.pages else len(chunk.tokens) * self._store.packs

    def fetch(self, pieces: Sequence[Piece], pages: Sequence[int], long_rope: bool, first_page: int = 0) -> None:
        """Always from the stored original, so that roundings do not add up. `pages` begin at `first_page`."""
        if not pieces:
            return
        if not all(piece.chunk in self._store.index for piece in pieces):
            raise CacheChanged
        size, table = self._model.pool.page_size, np.array(pages, dtype=np.int32)

        def targets(piece: Piece) -> Ints:
            return slots_of(
                table, np.arange(piece.low, piece.high, dtype=np.int32) + piece.origin - first_page * size, size
            )

        if pooled := [piece for piece in pieces if piece.chunk.pages]:
            read = [
                slots_of(c.pages, np.arange(low, high, dtype=np.int32) + c.start % size, size)
                for c, _, low, high in pooled
            ]
            shifts = [np.full(high - low, origin - chunk.start, np.int32) for chunk, origin, low, high in pooled]
            write = list(map(targets, pooled))
            self._model.copy(np.concatenate(read), np.concatenate(write), np.concatenate(shifts), long_rope)

        rest, hits = [piece for piece in pieces if not piece.chunk.pages], Counter[str]()
        for tier in self._store.tiers:
            own, rest = [p for p in rest if p.chunk in tier], [p for p in rest if p.chunk not in tier]
            for batch in self._batches(own):
                parcels = []
                for piece, packed in zip(batch, tier.read([piece.chunk for piece in batch]), strict=True):
                    if packed:
                        slots = np.pad(targets(piece), (piece.low, 0), constant_values=-1)
                        parcels.append(Parcel(packed, slots, piece.origin, long_rope, piece.origin - piece.chunk.start))
                self._transfer.load(parcels)
                hits[f"{tier.name}_hits"] += len(parcels)
        if hits.total() + len(pooled) < len(pieces):  # only now, so that one pass finds all the damage
            raise CacheChanged
        self._counts.update(hits)

    def _batches(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        step = max(1, READ_BYTES // (self._store.chunk_size * self._model.pool.layout.row_bytes))
        return (pieces[start : start + step] for start in range(0, len(pieces), step))
