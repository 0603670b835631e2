"""Gives sequences their pages, filled from the cache where it can, and takes them back."""

from __future__ import annotations

import contextlib
import uuid
from array import array
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
import torch

from kvboost_triton import device as devices
from kvboost_triton.cache.chunk import Chunk, root_hash
from kvboost_triton.cache.store import ABSENT, NO_LIMIT, ChunkStore, Prefix
from kvboost_triton.kv.overflow import Overflow
from kvboost_triton.model.runner import Runner
from kvboost_triton.model.step import ScheduledSequence
from kvboost_triton.options import EngineOptions, GenerationMode
from kvboost_triton.repair.fixed_ratio import Repair
from kvboost_triton.repair.lexicon import Lexicon
from kvboost_triton.repair.policy import SpanFinder
from kvboost_triton.results import Origin
from kvboost_triton.reuse import overflow as overflows
from kvboost_triton.reuse import sliding_window
from kvboost_triton.reuse.admission import FillPlanner, Match
from kvboost_triton.reuse.fetch import CacheChanged, Fetch, TooSlow
from kvboost_triton.reuse.lookup import TierDeadline, TierLookups
from kvboost_triton.reuse.recurrent import StateSlots
from kvboost_triton.reuse.sequence import Namespace, SequenceState
from kvboost_triton.reuse.sliding_window import WindowAllocation
from kvboost_triton.reuse.snapshots import Snapshots


class CacheManager:
    """Stands between the scheduler and the store: it looks sequences up, admits, publishes and releases them."""

    def __init__(self, runner: Runner, store: ChunkStore, options: EngineOptions, lexicon: Lexicon) -> None:
        self.store = store
        self.repair = Repair(runner.spec, options)
        self.counts = Counter[str]()
        self._runner = runner
        self._page_size = runner.pool.page_size
        self._spans = SpanFinder(options, store.index.spans, lexicon, runner.spec.free_rows)
        self._planner = FillPlanner(store, self._spans, runner.spec.moves_text)
        self.deadline = TierDeadline()
        self.snapshots = Snapshots(runner.pool.states, store) if runner.spec.states else None
        self._lookups = TierLookups(store, self.deadline)
        self._fetches: dict[SequenceState, Fetch] = {}  # of sequences that hold pages, and wait for their contents
        self._most_fetches = options.max_batch_size
        self._next_to_fetch = set[SequenceState]()
        self._step_rows = options.prefill_chunk_size
        self._edition: list[str] = []  # set once the weights have changed

    @property
    def has_fetched(self) -> bool:
        """Whether a fetch can go on, or be finished, without waiting."""
        return any(fetch.is_ready for fetch in self._fetches.values())

    def namespace(self, salt: str | None, long_rope: bool, adapter: str | None = None) -> Namespace:
        # The weights need no part in this: memory belongs to one model, and each file names its own.
        extras = [*self._edition, {"lora": adapter}] if adapter else self._edition
        return Namespace(root_hash(str(self._runner.spec.dtype), long_rope, salt, *extras), long_rope)

    def start_afresh(self) -> None:
        """Find no earlier text from now on, and let no other engine find ours: the weights have changed."""
        self._edition = [uuid.uuid4().hex]

    def waits_for_storage(self, sequence: SequenceState) -> bool:
        """Whether a sequence's lookup is under way, or it waits for its turn to read. The first call starts it.

        A sequence that only fills the cache also waits while the disk is behind, since its text would not be kept.
        """
        tiers = self.store.storage_tiers
        if not (tiers and sequence.uses_cache):
            return False
        if sequence in self._next_to_fetch and len(self._fetches) >= self._most_fetches:
            return True
        if not sequence.looked_up:
            moved = sequence.takes_moved and self._runner.spec.moves_text
            if not self._lookups.is_over(sequence, self._namespace_of(sequence).root, moved):
                return True
            sequence.note_lookup()
        return not sequence.policy.generates and any(tier.congested for tier in tiers)

    def look_up(self, sequence: SequenceState) -> Match:
        """Find a sequence's prefix in the index. Nothing is taken until it is admitted."""
        namespace = self._namespace_of(sequence)
        store = self.store
        if not sequence.uses_cache:
            return Match(namespace, Prefix(0, [], array("i")))
        prefix = store.match(namespace.root, sequence.reusable)
        if (confirmed := sequence.policy.scope.confirmed(prefix.length)) < prefix.length:
            prefix = store.match(namespace.root, sequence.keys[:confirmed])

        def is_usable(chunk: Chunk, quantised_tokens: int) -> bool:
            return not (sequence.stays_exact and (chunk.provenance or quantised_tokens))

        def is_whole(chunk: Chunk) -> bool:
            return is_usable(chunk, store.quantised_tokens(chunk)) and not store.is_only_in(
                chunk, sequence.skipped_tiers
            )

        for index, chunk in enumerate(prefix.chunks if sequence.stays_exact or sequence.skipped_tiers else ()):
            if not (is_usable(chunk, chunk.quantised_tokens) if chunk.pages else is_whole(chunk)):
                prefix = Prefix(chunk.start, prefix.chunks[:index], prefix.pages[: chunk.start // self._page_size])
                break
        if self.snapshots:
            return self.snapshots.resumable(sequence, Match(namespace, prefix), is_whole)
        if not store.window_pages:
            return Match(namespace, prefix)
        resident = overflows.resident_pages(store) * self._page_size if self.overflows(sequence) else NO_LIMIT
        return Match(namespace, sliding_window.resumable(prefix, store, is_whole, resident), prefix.length)

    def is_being_fetched(self, match: Match) -> bool:
        """Whether another sequence is reading the next chunk of this prefix, and will share a page of it or more."""
        chunks = match.prefix.chunks if self._fetches else ()
        unshared = (chunk for chunk in chunks if match.prefix.pages[chunk.start // self._page_size] == ABSENT)
        chunk = next(filter(self.store.needs_storage, unshared), None)
        return chunk is not None and any(
            chunk in fetch.stored and chunk.start + self._page_size <= min(fetch.admission.cached, match.prefix.length)
            for fetch in self._fetches.values()
        )

    def overflows(self, sequence: SequenceState) -> bool:
        """Whether a sequence is too long for the whole pool."""
        return self._pages_for(len(sequence.tokens)) + (1 if self.store.window_pages else 0) > self.store.pages.size

    def admit(self, sequence: SequenceState, match: Match, spare: int, waiting: Sequence[SequenceState] = ()) -> bool:
        """Take pages for a sequence and fill them, if that leaves `spare` pages available.

        It may then be `fetching` from storage, until `finish_fetch`. If this raises, the sequence holds nothing.
        """
        if self.snapshots and not self.snapshots.free_seats:
            return False
        pages = self.store.pages
        page_count = self._pages_for(len(sequence.tokens))
        borrowed = 0
        overflow = None
        if self.overflows(sequence):
            page_count = overflows.resident_pages(self.store)
            borrowed = overflows.borrowed_pages(self.store)
            overflow = Overflow(self._runner.pool, page_count * self._page_size)
            match = match if borrowed else match._replace(prefix=Prefix(0, [], array("i")), snapshot=None)
        table = np.full(page_count + borrowed, ABSENT, dtype=np.int32)
        whole = min(match.prefix.length // self._page_size, page_count)
        table[:whole] = match.prefix.pages[:whole]
        shared = array("i", table[table != ABSENT].tobytes())
        lease = None
        source = list[int]()
        if self.store.window_pages:  # the page to copy from is held meanwhile, or it could lose its frame
            source = [page for page in match.prefix.pages[whole:page_count] if page != ABSENT]
            lease = WindowAllocation(
                self.store, match.prefix.length, self._step_rows, (match.known, sequence.prompt_length)
            )
        if pages.available - pages.unused([*shared, *source]) < len(table) - len(shared) + spare:
            return False
        if lease and not lease.begin(table, page_count, source, spare):
            return False
        pages.hold([*shared, *source])
        seat = self.snapshots.seat(sequence, match, waiting) if self.snapshots else None
        try:
            admission, slices = self._planner.plan(sequence, match, table, overflow, lease, waiting)
            self._copy_last_page(match.prefix, admission.pages)
            fetch = Fetch(self._runner, self.store, self.deadline, admission._replace(seat=seat), table)
            if len(self._fetches) >= self._most_fetches and any(
                self.store.needs_storage(part.chunk) for part in slices
            ):
                self._next_to_fetch.add(sequence)
                raise CacheChanged
            fetch.start(slices, sequence.skipped_tiers)
        except BaseException as error:
            self._give_back(table[table != ABSENT].tolist(), lease, seat)
            if isinstance(error, TooSlow):
                sequence.skip_tier(error.tier)
            raise
        finally:
            if lease:
                lease.end_copy()
            pages.release(source)
        self._next_to_fetch.discard(sequence)
        self._fetches[sequence] = fetch
        self.finish_fetch(sequence)
        return True

    def fetching(self, sequence: SequenceState) -> bool:
        return sequence in self._fetches

    def is_fetched(self, sequence: SequenceState) -> bool:
        return self._fetches[sequence].over

    def finish_fetch(self, sequence: SequenceState) -> bool:
        """Let a sequence run if its pages are filled. If they never will be, take them back and raise the cause."""
        fetch = self._fetches[sequence]
        if fetch.error:
            self.abandon(sequence)
            if isinstance(fetch.error, TooSlow):
                sequence.skip_tier(fetch.error.tier)
            raise fetch.error
        if not fetch.over:
            return False
        del self._fetches[sequence]
        self.counts.update(fetch.hits)
        if fetch.admission.lease:
            fetch.admission.lease.end_fill()
        self.store.pages.release(fetch.table[len(fetch.admission.pages) :].tolist())
        sequence.admit(fetch.admission)
        self.publish(sequence)  # what came from a lower tier is back in the pool, for others to share
        if self.snapshots and sequence.seat and sequence.computed:
            self.snapshots.take(sequence, sequence.computed, sequence.seat.slot)
        return True

    def abandon(self, sequence: SequenceState) -> None:
        """End the lookup or the fetch of a sequence that is not running."""
        self._lookups.forget(sequence)
        self._next_to_fetch.discard(sequence)
        if fetch := self._fetches.pop(sequence, None):
            fetch.cancel()
            self._give_back(fetch.table.tolist(), fetch.admission.lease, fetch.admission.seat)

    def grow(self, sequence: SequenceState, ahead: int = 0) -> bool:
        """Make room for a sequence's latest token and so many more. False if there is none."""
        needed = self._pages_for(len(sequence.tokens) + ahead) - len(sequence.pages)
        if needed > 0 and not sequence.overflow:
            if self.store.pages.available < needed:
                return False
            sequence.add_pages(self.store.allocate(needed))
        lease = sequence.lease
        return not lease or lease.slide(sequence.pages, sequence.computed, len(sequence.tokens), ahead)

    def publish(self, sequence: SequenceState) -> None:
        """Offer all that a sequence has computed in its pages to other sequences."""
        if sequence.uses_cache:
            for cursor in sequence.cursors:
                self.store.publish(cursor, sequence.keys_for(cursor), sequence.pages, sequence.computed)

    def keep_state(self, sequence: SequenceState, rows: ScheduledSequence) -> None:
        """Move a recurrent sequence on to the state that these rows have left, and cache their snapshots."""
        if self.snapshots and sequence.seat:
            for position, slot in sequence.seat.advance(int(rows.positions[0]), rows.state):
                self.publish(sequence)
                self.snapshots.take(sequence, position, slot)

    def release(self, sequence: SequenceState, *, publish: bool = False, finished: bool = False) -> None:
        """Take a sequence's pages back."""
        if publish:
            self.publish(sequence)
            if self.snapshots and sequence.uses_cache:
                self.snapshots.take_last(sequence, finished)
        self._give_back(sequence.pages, sequence.lease, sequence.seat)
        if publish and sequence.uses_cache and sequence.overflow:
            with contextlib.suppress(torch.OutOfMemoryError):  # what is not cached is only a miss
                overflows.publish(sequence, self.store)
        if finished:
            self.note_visit(sequence)
        sequence.release()

    def note_visit(self, sequence: SequenceState) -> None:
        """Remember a sequence that has finished, since what later ones take from other positions depends on that."""
        root = sequence.namespace.root
        scope = sequence.policy.scope
        if (sequence.origins == Origin.MOVED.value).any():
            self._spans.revisits.record(root, sequence.tokens, scope, sequence.history, sequence.was_fresh)
        if sequence.policy.mode == GenerationMode.CHUNK_KV_REUSE and sequence.policy.generates:
            self._spans.seen.record(root + scope.digest, sequence.tokens[: sequence.prompt_length])

    def poll(self) -> None:
        """Evict down to the budgets, and take in what the storage threads have finished."""
        self.store.trim()
        self.store.poll()
        for fetch in self._fetches.values():
            fetch.poll()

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
        self.store.resize(pages, self._runner.pool.window_pages)

    def forget(self, salt: str) -> None:
        """Drop all text that was cached under a salt."""
        for long_rope in False, True:
            self.store.clear(self.namespace(salt, long_rope).root)

    def quantise(self, salt: str) -> None:
        """Put a salt's text through quantisation, if the tiers have any."""
        for long_rope in (False, True) if self.store.quantises else ():
            self.store.demote(self.namespace(salt, long_rope).root)

    def reset(self) -> list[Future[None]]:
        """Forget all text, and zero the counters. Returns what tells when the storage tiers have erased theirs."""
        self._spans.revisits.clear()
        self._spans.seen.clear()
        self.counts.clear()
        return self.store.reset()

    def _namespace_of(self, sequence: SequenceState) -> Namespace:
        long_rope = self._runner.spec.uses_long_rope(len(sequence.tokens))
        return self.namespace(sequence.policy.salt, long_rope, sequence.policy.adapter)

    def _give_back(self, pages: Sequence[int], lease: WindowAllocation | None, seat: StateSlots | None) -> None:
        if self.snapshots and seat:
            self.snapshots.free_seats.append(seat.number)
        if lease:
            lease.end()
        self.store.pages.release(pages)

    def _copy_last_page(self, prefix: Prefix, pages: Sequence[int]) -> None:
        """Copy on write. Making room may have evicted the source, but nothing has been written over it yet."""
        size = self._page_size
        last, rest = divmod(prefix.length, size)
        if rest and last < len(pages) and prefix.pages[last] not in (ABSENT, pages[last]):
            offsets = np.arange(rest, dtype=np.int32)
            self._runner.copy(prefix.pages[last] * size + offsets, pages[last] * size + offsets)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
