"""Connects a request's overflow with the cache. Each chunk passes through a few borrowed pages of the pool."""

from __future__ import annotations

import numpy as np

from kvboost_triton.batch import Ints, slots_of
from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.reuse.fetch import Fetcher, Piece
from kvboost_triton.runtime.request import Placement, Request


def borrowed_pages(store: ChunkStore) -> int:
    """0 where the pool is smaller than a chunk, and so nothing is cached."""
    pages = store.chunk_size // store.page_size
    return pages if pages <= store.pool.size else 0


def resident_pages(store: ChunkStore) -> int:
    """The pages of a request that is too long for the pool: whole chunks, which leave some room for others."""
    step = borrowed_pages(store)
    return step and min(store.pool.size * 3 // 4, store.pool.size - step) // step * step


def _slots(pages: list[int], tokens: int, page_size: int) -> Ints:
    return slots_of(pages, np.arange(tokens, dtype=np.int32), page_size)


def fill(place: Placement, pieces: list[Piece], pages: list[int], fetcher: Fetcher, page_size: int) -> None:
    """Bring the cached prefix past the request's own pages into its overflow."""
    assert place.overflow
    for piece in pieces:
        fetcher.fetch([piece], pages, place.long_rope, first_page=piece.origin // page_size)
        place.overflow.copy(piece.origin, _slots(pages, piece.high, page_size), to_pool=False)


def publish(request: Request, place: Placement, store: ChunkStore) -> None:
    """Cache the overflow, for as long as the tiers have room to keep the chain unbroken."""
    assert place.overflow
    chain, size, count = place.chains[0], store.chunk_size, borrowed_pages(store)
    chunks, cached = store.index.match(place.root, request.tokens[: place.computed])
    if cached == place.computed or cached < place.overflow.start or not 0 < count <= store.pool.available:
        return
    chain.tip, chain.limit = chunks[cached // size - 1] if cached >= size else None, place.computed
    chain.published = 0  # what it had published may have been lost since
    for start in range(cached // size * size, place.computed, size):
        pages, stop = store.allocate(count), min(start + size, place.computed)
        try:
            if chain.tip and chain.tip not in store.index:
                return
            place.overflow.copy(start, _slots(pages, stop - start, store.page_size), to_pool=True)
            store.publish(chain, request.tokens, pages, stop, first_page=start // store.page_size)
        finally:
            store.pool.release(pages)
