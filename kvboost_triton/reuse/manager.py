"""Gives sequences their pages, filled from the cache where it can, and takes them back."""

from __future__ import annotations

import contextlib
import uuid
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints
from kvboost_triton.cache.chunk import Chunk, Provenance, root_hash
from kvboost_triton.cache.store import ABSENT, NO_LIMIT, ChunkStore, Prefix, PublishCursor
from kvboost_triton.cache.windows import Span
from kvboost_triton.kv.overflow import Overflow
from kvboost_triton.model.runner import Runner
from kvboost_triton.options import EngineOptions
from kvboost_triton.results import Origin
from kvboost_triton.reuse import overflow as overflows
from kvboost_triton.reuse.fetch import CacheChanged, ChunkSlice, Fetcher
from kvboost_triton.reuse.repair import Repair
from kvboost_triton.reuse.revisits import History
from kvboost_triton.reuse.sequence import Admission, Namespace, SequenceState
from kvboost_triton.reuse.spans import SpanFinder


class Match(NamedTuple):
    """What the cache has of a sequence's start."""

    namespace: Namespace
    prefix: Prefix


class CacheManager:
    def __init__(
        self, runner: Runner, store: ChunkStore, options: EngineOptions, ends_clause: Callable[[int], bool]
    ) -> None:
        self.store, self.repair, self.counts = store, Repair(runner.spec, options), Counter[str]()
        self._runner, self._page_size = runner, runner.pool.page_size
        self._fetcher = Fetcher(runner, store, self.counts)
        self._spans = SpanFinder(options, store.index.windows, ends_clause, runner.spec.free_rows)
        self._edition: list[str] = []  # set once the weights have changed

    def namespace(self, salt: str | None, long_rope: bool, adapter: str | None = None) -> Namespace:
        # The weights need no part in this: memory belongs to one model, and each file names its own.
        extras = [*self._edition, {"lora": adapter}] if adapter else self._edition
        return Namespace(root_hash(str(self._runner.spec.dtype), long_rope, salt, *extras), long_rope)

    def start_afresh(self) -> None:
        """Find no earlier text from now on, and let no other engine find ours: the weights have changed."""
        self._edition = [uuid.uuid4().hex]

    def look_up(self, sequence: SequenceState) -> Match:
        """Find a sequence's cached prefix. Nothing is taken until it is admitted."""
        spec, policy = self._runner.spec, sequence.policy
        namespace = self.namespace(policy.salt, spec.uses_long_rope(len(sequence.tokens)), policy.adapter)
        if not sequence.uses_cache:
            return Match(namespace, Prefix(0, [], array("i")))
        moved = sequence.takes_moved and spec.moves_keys
        for tier in self.store.storage_tiers:
            tier.discover(namespace.root, sequence.tokens, moved, again=sequence.looked_up)
        sequence.note_lookup()
        prefix = self.store.match(namespace.root, sequence.reusable)
        if sequence.stays_exact:
            inexact = (chunk for chunk in prefix.chunks if chunk.provenance or self.store.quantised_tokens(chunk))
            if first := next(inexact, None):
                prefix = self.store.match(namespace.root, sequence.tokens[: first.start])
        return Match(namespace, prefix)

    def overflows(self, sequence: SequenceState) -> bool:
        """Whether a sequence is too long for the whole pool."""
        return self._pages_for(len(sequence.tokens)) > self.store.pages.size

    def admit(self, sequence: SequenceState, match: Match, spare: int, waiting: Sequence[SequenceState] = ()) -> bool:
        """Take pages for a sequence and fill them, if that leaves `spare` pages available.

        If it raises, the sequence holds nothing.
        """
        pages, page_count, borrowed, overflow = self.store.pages, self._pages_for(len(sequence.tokens)), 0, None
        if self.overflows(sequence):
            page_count, borrowed = overflows.resident_pages(self.store), overflows.borrowed_pages(self.store)
            overflow = Overflow(self._runner.pool, page_count * self._page_size)
            match = match if borrowed else match._replace(prefix=Prefix(0, [], array("i")))
        table = np.full(page_count + borrowed, ABSENT, dtype=np.int32)
        whole = min(match.prefix.length // self._page_size, page_count)
        table[:whole] = match.prefix.pages[:whole]
        shared = array("i", table[table != ABSENT].tobytes())
        if pages.available - pages.unused(shared) < len(table) - len(shared) + spare:
            return False
        pages.hold(shared)
        try:
            admission, slices = self._plan_fill(sequence, match, table, overflow, waiting)
            self._fill(admission, match.prefix, slices, table[page_count:].tolist())
            sequence.admit(admission)
            self.publish(sequence)  # what came from a lower tier is back in the pool, for others to share
        except BaseException:
            pages.release(table[table != ABSENT].tolist())
            sequence.release()
            raise
        pages.release(table[page_count:].tolist())
        return True

    def _plan_fill(
        self,
        sequence: SequenceState,
        match: Match,
        table: Ints,
        overflow: Overflow | None,
        waiting: Sequence[SequenceState],
    ) -> tuple[Admission, list[ChunkSlice]]:
        """Complete the page table. Returns what the sequence starts from, and the parts of its prefix to copy in."""
        (namespace, prefix), store = match, self.store
        resident = overflow.start if overflow else len(table) * self._page_size
        unshared = (chunk for chunk in prefix.chunks if not chunk.pages or chunk.start >= resident)
        slices = [ChunkSlice(chunk, chunk.start, 0, min(chunk.stop, prefix.length) - chunk.start) for chunk in unshared]
        quantised = {chunk: chunk.quantised_tokens for chunk in prefix.chunks if chunk.quantised_tokens}
        store.touch(prefix.chunks)
        spans, history = self._allocate(sequence, match, table, waiting, moves=overflow is None)
        quantised |= {part.chunk: store.quantised_tokens(part.chunk) for part in slices}

        cursor = PublishCursor(namespace.root, long_rope=namespace.long_rope)
        if not any(part.origin < resident for part in slices):
            cursor.published = prefix.length
        if not slices and prefix.length >= store.chunk_size:
            cursor.tip = prefix.chunks[prefix.length // store.chunk_size - 1]
        ends = (min(chunk.start + count, prefix.length) for chunk, count in quantised.items() if count)
        cursor.quantised_until = max(ends, default=0)
        least = Provenance.QUANTISED if cursor.quantised_until else Provenance.EXACT
        cursor.provenance = max([least, *(chunk.provenance for chunk in prefix.chunks)])
        cursor.limit = spans[0].start if spans else resident if overflow else NO_LIMIT
        if cursor.provenance and sequence.stays_exact:  # making room has packed some of the prefix
            raise CacheChanged
        pages = array("i", table[: resident // self._page_size].tobytes())
        return Admission(namespace, pages, prefix.length, cursor, spans, history, overflow), slices

    def _allocate(
        self, sequence: SequenceState, match: Match, table: Ints, waiting: Sequence[SequenceState], moves: bool
    ) -> tuple[list[Span], History]:
        """Fill the table's gaps and find the moved spans, whose sources eviction spares if it can."""

        def find() -> tuple[list[Span], History]:
            if moves and self._runner.spec.moves_keys:
                return self._spans.find(sequence, match.namespace.root, match.prefix.length, waiting)
            return [], History()

        (spans, history), pages = find(), self.store.pages
        sources: list[Chunk] = list({chunk: None for span in spans for chunk, *_ in span.pieces()})
        gaps, evictions = table == ABSENT, self.store.evictions
        self.store.touch(sources)
        held = list({page for chunk in sources for page in chunk.pages})
        if pages.available - pages.unused(held) < gaps.sum():
            held = []
        pages.hold(held)
        table[gaps] = self.store.allocate(int(gaps.sum()), wanted={*match.prefix.chunks, *sources})
        pages.release(held)
        return find() if sources and self.store.evictions > evictions else (spans, history)

    def _fill(self, admission: Admission, prefix: Prefix, slices: list[ChunkSlice], borrowed: list[int]) -> None:
        """Copy the prefix's unshared parts and the moved spans to their pages."""
        size, pages, long_rope = self._page_size, admission.pages, admission.namespace.long_rope
        # Copy on write. Making room may have evicted the source, but nothing has been written over it yet.
        last, rest = divmod(prefix.length, size)
        if rest and last < len(pages) and prefix.pages[last] not in (ABSENT, pages[last]):
            offsets = np.arange(rest, dtype=np.int32)
            self._runner.copy(prefix.pages[last] * size + offsets, pages[last] * size + offsets)
        resident = [part for part in slices if part.origin < len(pages) * size]
        moved = [ChunkSlice(*piece) for span in admission.spans for piece in span.pieces()]
        self._fetcher.fetch(resident + moved, pages, long_rope)
        if admission.overflow:
            overflows.fill(admission.overflow, slices[len(resident) :], borrowed, self._fetcher, long_rope)

    def grow(self, sequence: SequenceState, ahead: int = 0) -> bool:
        """Make room for a sequence's latest token and so many more. False if there is none."""
        needed = self._pages_for(len(sequence.tokens) + ahead) - len(sequence.pages)
        if needed > 0 and not sequence.overflow:
            if self.store.pages.available < needed:
                return False
            sequence.add_pages(self.store.allocate(needed))
        return True

    def commit(self, sequence: SequenceState, positions: Ints, norms: NDArray[np.float32]) -> None:
        """Record that these positions have been computed, and publish them."""
        sequence.advance(positions, norms)
        self.publish(sequence)

    def publish(self, sequence: SequenceState) -> None:
        """Offer all that a sequence has computed in its pages to other sequences."""
        if sequence.uses_cache:
            for cursor in sequence.cursors:
                self.store.publish(cursor, sequence.tokens, sequence.pages, sequence.computed)

    def release(self, sequence: SequenceState, *, publish: bool = False, finished: bool = False) -> None:
        """Take a sequence's pages back. One that has `finished` with moved text in it counts as a visit to that."""
        if publish:
            self.publish(sequence)
        self.store.pages.release(sequence.pages)
        if publish and sequence.uses_cache and sequence.overflow:
            with contextlib.suppress(torch.OutOfMemoryError):  # what is not cached is only a miss
                overflows.publish(sequence, self.store)
        if finished and (sequence.origins == Origin.MOVED.value).any():
            self._spans.revisits.record(sequence.namespace.root, sequence.tokens, sequence.history)
        sequence.release()

    def poll(self, idle: bool = False) -> None:
        """Evict down to the budgets, and take in what the storage threads have finished. If `idle`, wait for them."""
        self.store.trim()
        for tier in self.store.storage_tiers:
            tier.poll(idle)

    def shrink(self, pages: int) -> None:
        """Move all cached text down a tier, and start again with a smaller pool. No sequence may hold pages."""
        self.store.demote()
        self._runner.resize(0)
        devices.release_cached(self._runner.spec.device)
        while True:
            try:
                self._runner.resize(pages)
                break
            except torch.OutOfMemoryError:
                if not (pages := pages // 2):
                    raise
        self.store.resize(pages)

    def forget(self, salt: str) -> None:
        """Drop all text that was cached under a salt."""
        for long_rope in False, True:
            self.store.clear(self.namespace(salt, long_rope).root)

    def quantise(self, salt: str) -> None:
        """Put a salt's text through quantisation, if the tiers have any."""
        for long_rope in (False, True) if self.store.quantises else ():
            self.store.demote(self.namespace(salt, long_rope).root)

    def reset(self) -> None:
        """Forget all text, and zero the counters."""
        self.store.reset()
        self._spans.revisits.clear()
        self.counts.clear()

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
