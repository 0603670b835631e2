"""Works out how a sequence's pages are to be filled: what is shared, what is copied, and how exact that leaves it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from kvboost_triton.batch import Ints
from kvboost_triton.cache.chunk import Chunk, Provenance
from kvboost_triton.cache.span_index import Span
from kvboost_triton.cache.store import ABSENT, NO_LIMIT, ChunkStore, Prefix, PublishCursor
from kvboost_triton.kv.overflow import Overflow
from kvboost_triton.repair.policy import SpanFinder
from kvboost_triton.reuse.fetch import CacheChanged, ChunkSlice
from kvboost_triton.reuse.sequence import Admission, MovedSpans, Namespace, SequenceState
from kvboost_triton.reuse.sliding_window import WindowAllocation


class Match(NamedTuple):
    """What the cache has of a sequence's start."""

    namespace: Namespace
    prefix: Prefix
    known: int = 0  # how long the prefix would be if no frames had been lost, and no snapshot were needed
    snapshot: Chunk | None = None  # of the recurrent state at the prefix's end


class FillPlanner:
    def __init__(self, store: ChunkStore, spans: SpanFinder, moves_keys: bool) -> None:
        self._store = store
        self._spans = spans
        self._moves_keys = moves_keys

    def plan(
        self,
        sequence: SequenceState,
        match: Match,
        table: Ints,
        overflow: Overflow | None,
        lease: WindowAllocation | None,
        waiting: Sequence[SequenceState],
    ) -> tuple[Admission, list[ChunkSlice]]:
        """Complete the page table. Returns what the sequence starts from, and the slices to copy in."""
        (namespace, prefix, _, snapshot) = match
        store = self._store
        resident = overflow.start if overflow else len(table) * self._store.page_size
        size = store.page_size
        unshared = (one for one in prefix.chunks if one.start >= resident or prefix.pages[one.start // size] == ABSENT)
        slices = [ChunkSlice(chunk, chunk.start, 0, min(chunk.stop, prefix.length) - chunk.start) for chunk in unshared]
        quantised = {chunk: chunk.quantised_tokens for chunk in prefix.chunks if chunk.quantised_tokens}
        store.touch(prefix.chunks)
        moves = self._allocate(sequence, match, table, resident // size, lease, waiting, may_move=overflow is None)
        quantised |= {part.chunk: store.quantised_tokens(part.chunk) for part in slices}

        cursor = PublishCursor(namespace.root, long_rope=namespace.long_rope)
        if not any(part.origin < resident for part in slices):
            cursor.published = prefix.length
        if not slices and prefix.length >= store.chunk_size:
            cursor.tip = prefix.chunks[prefix.length // store.chunk_size - 1]
        ends = (min(chunk.start + count, prefix.length) for chunk, count in quantised.items() if count)
        cursor.quantised_until = max(ends, default=0)
        least = Provenance.QUANTISED if cursor.quantised_until else Provenance.EXACT
        cursor.provenance = max([least, *(chunk.provenance for chunk in [*prefix.chunks, *filter(None, [snapshot])])])
        cursor.limit = moves.spans[0].start if moves.spans else resident if overflow else NO_LIMIT
        if cursor.provenance and sequence.stays_exact:  # making room has packed some of the prefix
            raise CacheChanged
        moved = [ChunkSlice(*piece) for span in moves.spans for piece in span.pieces()]
        slices += [ChunkSlice(snapshot, 0, 0, snapshot.stop)] if snapshot else []
        pages = array("i", table[: resident // size].tobytes())
        return Admission(namespace, pages, prefix.length, cursor, moves, overflow, lease), slices + moved

    def _allocate(
        self,
        sequence: SequenceState,
        match: Match,
        table: Ints,
        page_count: int,
        lease: WindowAllocation | None,
        waiting: Sequence[SequenceState],
        may_move: bool,
    ) -> MovedSpans:
        """Fill the table's gaps and find the moved spans, whose sources eviction spares if it can."""

        may_move &= self._moves_keys and (lease is None or lease.has_room_for(page_count))

        def can_come(span: Span) -> bool:
            return not any(self._store.is_only_in(chunk, sequence.skipped_tiers) for chunk, *_ in span.pieces())

        def find() -> MovedSpans:
            if may_move:
                return self._spans.find(sequence, match.namespace.root, match.prefix.length, waiting, can_come)
            return MovedSpans()

        moves = find()
        pages = self._store.pages
        sources: list[Chunk] = list({chunk: None for span in moves.spans for chunk, *_ in span.pieces()})
        sources += [match.snapshot] if match.snapshot else []
        gaps = table == ABSENT
        evictions = self._store.evictions
        self._store.touch(sources)
        held = list({page for chunk in sources for page in chunk.pages})
        if pages.available - pages.unused(held) < gaps.sum():
            held = []
        pages.hold(held)
        table[gaps] = self._store.allocate(int(gaps.sum()), wanted := {*match.prefix.chunks, *sources})
        pages.release(held)
        if lease:
            lease.fill(table, page_count, sources, wanted)
        return find() if sources and (lease or self._store.evictions > evictions) else moves
