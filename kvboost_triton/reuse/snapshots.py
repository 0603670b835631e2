"""A recurrent model resumes only where its state was saved. This finds such snapshots, and takes them."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Callable, Sequence

import torch

from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.store import ChunkStore, Prefix
from kvboost_triton.kv.states import StatePool
from kvboost_triton.reuse import overflow as overflows
from kvboost_triton.reuse import recurrent
from kvboost_triton.reuse.admission import Match
from kvboost_triton.reuse.recurrent import StateSlots
from kvboost_triton.reuse.sequence import SequenceState


class Snapshots:
    """Also hands out the seats."""

    def __init__(self, states: StatePool, store: ChunkStore) -> None:
        self.scratch_slots = states.scratch_slots
        self._store = store
        self.free_seats = list(reversed(range(states.max_states)))
        self._every = recurrent.spacing(states.rows, store.chunk_size)

    def resumable(self, sequence: SequenceState, match: Match, is_usable: Callable[[Chunk], bool]) -> Match:
        """Cut a match back to its last snapshot."""
        (namespace, prefix, *_) = match
        store = self._store
        found = store.index.snapshots(namespace.root, prefix.chunks, sequence.keys[: prefix.length])
        found = (one for one in found if sequence.policy.scope.confirmed(one.stop) == one.stop)
        if (snapshot := next(filter(is_usable, found), None)) is None:
            return Match(namespace, Prefix(0, [], array("i")), prefix.length)
        chunks, pages = (-(-snapshot.stop // size) for size in (store.chunk_size, store.page_size))
        return Match(
            namespace, Prefix(snapshot.stop, prefix.chunks[:chunks], prefix.pages[:pages]), prefix.length, snapshot
        )

    def seat(self, sequence: SequenceState, match: Match, waiting: Sequence[SequenceState]) -> StateSlots:
        """A free seat, with marks also where the sequence branches off cached text or off those that wait."""
        marks: list[int] = []
        if sequence.uses_cache:
            kind = sequence.policy.salt, sequence.policy.adapter
            alike = (one for one in waiting if one.uses_cache and (one.policy.salt, one.policy.adapter) == kind)
            branches = [match.known, *map(sequence.shared_length, alike)]
            marks = recurrent.choose_marks(
                match.prefix.length, sequence.prompt_length, sequence.turn_boundaries, branches, self._every
            )
        return StateSlots(self.free_seats.pop(), match.prefix.length, marks, match.snapshot)

    def take(self, sequence: SequenceState, position: int, slot: int) -> None:
        """Cache the state in a slot, which is that after `position` published tokens."""
        source = sequence.seat and sequence.seat.source
        (system_end, header_start, _) = sequence.turn_boundaries
        is_last_turns = source and position == header_start and system_end < source.stop < position
        if is_last_turns and source and source.uses <= 2 and source in self._store.index:  # no other has used it
            self._store.touch([source], superseded=True)
        with contextlib.suppress(torch.OutOfMemoryError):  # what is not cached is only a miss
            if sequence.overflow and position > sequence.overflow.start:
                overflows.publish(sequence, self._store)
            self._store.publish_snapshot(sequence.cursors[0], sequence.keys[:position], slot)

    def take_last(self, sequence: SequenceState, finished: bool) -> None:
        """Cache the state of a sequence that leaves, if it has answered or come some way since its last snapshot."""
        seat = sequence.seat
        position = sequence.computed
        assert seat
        least = min(seat.last_snapshot + recurrent.NEAR, max(seat.last_snapshot, sequence.prompt_length) + 1)
        is_lost = sequence.turn_boundaries.drops_header and finished
        if position >= max(least, recurrent.FIRST) and not (seat.is_invalid or is_lost):
            self.take(sequence, position, seat.slot)
