"""Connects a sequence's overflow with the cache. Each chunk passes through a few borrowed pages of the pool."""

from __future__ import annotations

import dataclasses

import numpy as np

from kvboost_triton.batch import slots_of
from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.reuse.sequence import SequenceState


def borrowed_pages(store: ChunkStore) -> int:
    """The pages that a chunk passes through; 0 where the pool is smaller than that, and so nothing is cached."""
    pages = store.chunk_size // store.page_size
    return pages if pages <= store.pages.size else 0


def resident_pages(store: ChunkStore) -> int:
    """The pages of a sequence that is too long for the pool: whole chunks, which leave some room for others."""
    step = borrowed_pages(store)
    return (
        min(store.pages.size * 3 // 4, store.pages.size - step - (1 if store.window_pages else 0)) // step * step
        if step
        else 0
    )


def publish(sequence: SequenceState, store: ChunkStore) -> None:
    """Cache a sequence's overflow, for as long as the tiers have room to keep the chain unbroken."""
    overflow = sequence.overflow
    computed = sequence.computed
    size = store.chunk_size
    count = borrowed_pages(store)
    assert overflow
    chunks, cached = store.index.match(sequence.namespace.root, sequence.keys[:computed])
    if cached == computed or cached < overflow.start or not 0 < count <= store.pages.available:
        return
    if store.window_pages and store.window_pages.available < count:
        return
    tip = chunks[cached // size - 1] if cached >= size else None
    cursor = dataclasses.replace(sequence.cursors[0], tip=tip, limit=computed, published=0)  # some may have been lost
    for start in range(cached // size * size, computed, size):
        pages = store.allocate(count)
        stop = min(start + size, computed)
        if store.window_pages:
            store.take_window_pages(pages)
        try:
            if cursor.tip and cursor.tip not in store.index:
                return
            slots = slots_of(pages, np.arange(stop - start, dtype=np.int32), store.page_size)
            overflow.copy(start, slots, to_pool=True)
            store.publish(cursor, sequence.keys, pages, stop, first_page=start // store.page_size)
        finally:
            for page in pages if store.window_pages else ():
                store.release_window_page(page, keep=True)
            store.pages.release(pages)
