"""One sequence's tokens, what it may reuse, and how much of its KV is in its pages."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.batch import Ints, Tokens
from kvboost_triton.cache.chunk import Provenance, common_length
from kvboost_triton.cache.keys import NO_SCOPE, SIGNATURE_KEYS, KeyScope
from kvboost_triton.cache.span_index import MIN_SPAN, Span
from kvboost_triton.cache.store import NO_LIMIT, PublishCursor
from kvboost_triton.kv.overflow import Overflow
from kvboost_triton.model.step import ScheduledSequence
from kvboost_triton.options import GenerationMode
from kvboost_triton.repair.history import History
from kvboost_triton.repair.new_text import NO_NEWS, News
from kvboost_triton.results import Origin
from kvboost_triton.reuse.recurrent import StateSlots
from kvboost_triton.reuse.sliding_window import WindowAllocation
from kvboost_triton.text.prompts import TurnBoundaries


class Namespace(NamedTuple):
    """Which cached text a sequence can see and add to."""

    root: bytes
    long_rope: bool


class ReusePolicy(NamedTuple):
    mode: GenerationMode
    salt: str | None = None
    adapter: str | None = None  # the digest of its weights
    exact_only: bool = False
    generates: bool = True  # whether the last token's logits are wanted
    score_depth: int | None = None  # set where the prompt's log-probabilities are wanted
    approximate_reuse: bool = False
    scope: KeyScope = NO_SCOPE  # the part that is an end user's own


class MovedSpans(NamedTuple):
    """The spans that a sequence takes from other positions, and what was found out in choosing them."""

    spans: Sequence[Span] = ()
    history: History = History()
    news: News = NO_NEWS


class FirstPass(NamedTuple):
    """The step that ends a first pass over moved spans, and measures their drift."""

    samples: Ints
    positions: Ints  # those, and the pass's last ones


class Admission(NamedTuple):
    """What a sequence starts from, each time that it is given pages."""

    namespace: Namespace
    pages: Tokens
    cached: int  # the length of the prefix that is in them
    cursor: PublishCursor
    moves: MovedSpans
    overflow: Overflow | None
    lease: WindowAllocation | None = None
    seat: StateSlots | None = None


def _reused(origins: NDArray[np.uint8]) -> NDArray[np.bool_]:
    # Against an enum, rather than its value, NumPy would first widen the array.
    return (origins == Origin.PREFIX.value) | (origins == Origin.MOVED.value)


class SequenceState:
    """A sequence's place in the pool and the cache. Only its own methods change it."""

    def __init__(self, prompt: Tokens, policy: ReusePolicy, turn_boundaries: TurnBoundaries | None = None) -> None:
        self.tokens, self.prompt_length, self.policy = prompt[:], len(prompt), policy  # the prompt, then the answer
        self.keys = policy.scope.keys(self.tokens)  # for the cache. With no scope, it is the same array
        self.exact = True
        self.turn_boundaries = turn_boundaries or TurnBoundaries()
        self.prompt_origins = np.zeros(len(prompt), dtype=np.uint8)  # as they are reported, over all admissions
        self._scored = 0  # of the prompt's positions
        self.looked_up = False
        self._was_admitted = False
        self.skipped_tiers: set[str] = set()
        self.release()

    def release(self) -> None:
        """Forget all that belongs to an admission."""
        self.namespace = Namespace(b"", False)
        self.history = History()
        self.news = NO_NEWS
        self.pages: Tokens = array("i")
        self.computed = 0  # every position below this has its final KV in the pages
        self.origins: NDArray[np.uint8] = np.zeros(0, np.uint8)  # of the tokens that it was admitted with
        self.spans: Sequence[Span] = ()  # moved in, and waiting for their repair to be chosen
        self.trial: FirstPass | None = None  # set during a first pass, whose rows past the first span are not final
        self.was_fresh = False  # whether such a pass has found no drift
        self.cursors: list[PublishCursor] = []  # the first is the prefix's
        self.overflow: Overflow | None = None  # set where the pool is too small for it
        self.lease: WindowAllocation | None = None  # set where the pool has frames
        self.seat: StateSlots | None = None  # set where the model has recurrent state
        self._todo: Ints | None = None  # the positions left to compute, where some are skipped
        self._norms = array("f")  # of the keys that it has computed, by position

    @property
    def uses_cache(self) -> bool:
        return self.policy.mode != GenerationMode.BASELINE

    @property
    def answering(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def stays_exact(self) -> bool:
        """Whether it has asked for exact text only, or began its answer exactly and was then preempted."""
        return self.policy.exact_only or (self.answering and self.exact)

    @property
    def is_scoring(self) -> bool:
        """Whether its prompt still has rows to compute for their logits, which no cache has."""
        return self.policy.score_depth is not None and self._scored < self.prompt_length - 1

    @property
    def takes_moved(self) -> bool:
        wanted = self.policy.mode == GenerationMode.CHUNK_KV_REUSE and self.policy.generates
        return wanted and self.policy.approximate_reuse and not (self.stays_exact or self.is_scoring)

    @property
    def cached_tokens(self) -> int:
        return int(np.count_nonzero(_reused(self.prompt_origins)))

    @property
    def recomputed_tokens(self) -> int:
        return int(np.count_nonzero(self.prompt_origins == Origin.REPAIRED.value))

    @property
    def reusable(self) -> Tokens:
        """The keys of the tokens that may come from the cache. The last is computed if its logits are wanted."""
        if self.is_scoring:
            return self.keys[: self._scored]
        return self.keys[:-1] if self.policy.generates else self.keys[:]

    def keys_for(self, cursor: PublishCursor) -> Tokens:
        """Return the keys under which a cursor publishes."""
        return self.policy.scope.keys(self.tokens, cursor.start) if cursor.start else self.keys

    def shared_length(self, other: SequenceState) -> int:
        """Return the length of the prefix that it can share with another sequence of its namespace."""
        return self.policy.scope.confirmed(common_length(self.keys, other.keys))

    def can_take(self, length: int, other: SequenceState) -> bool:
        """Return whether it could take its first `length` tokens from another sequence of its namespace."""
        shared = common_length(self.reusable[: length + SIGNATURE_KEYS], other.keys)
        return self.policy.scope.confirmed(shared) >= length

    def pending(self) -> Ints:
        """The positions that can be computed now."""
        if self._todo is not None:
            return self._todo
        stop = self.spans[0].start if self.spans else len(self.tokens)
        if self.overflow and self.computed < self.overflow.start:
            stop = self.overflow.start
        if self.lease and self.lease.high < len(self.pages):
            stop = min(stop, self.lease.stop)
        return np.arange(self.computed, stop, dtype=np.int32)

    def rows(
        self,
        positions: NDArray[np.integer],
        before: ScheduledSequence | None = None,
        scratch_slots: Iterator[int] | None = None,
    ) -> ScheduledSequence:
        """Rows that may follow those of a step under way. `scratch_slots` are slots for the snapshots among them."""
        tokens = np.frombuffer(self.tokens, dtype=np.int32)[positions]
        wants_logits = 1 if self.policy.generates and positions[-1] + 1 == len(self.tokens) else 0
        rows = self._with_state(self._rows(tokens, positions.astype(np.int32), wants_logits), before, scratch_slots)
        if not self.is_scoring:
            return rows
        following = self.tokens[positions[0] + 1 : min(positions[-1] + 2, self.prompt_length)]
        return rows._replace(scored=following.tolist(), depth=self.policy.score_depth or 0)

    def decode_rows(self, draft: Sequence[int] = ()) -> ScheduledSequence:
        """The last token and a draft of the next ones, each with logits.

        A recurrent state cannot be rewound, so it stops short of a draft. What was accepted of the last comes first.
        """
        first = min(self.computed, len(self.tokens) - 1) if self.seat else len(self.tokens) - 1
        tokens = np.array([*self.tokens[first:], *draft], np.int32)
        return self._with_state(self._rows(tokens, np.arange(first, first + len(tokens), dtype="i"), 1 + len(draft)))

    def rows_with_token_on_device(self, draw: int, before: ScheduledSequence) -> ScheduledSequence:
        """The token that the step under way is drawing, with logits."""
        rows = self._rows(np.array([draw], np.int32), np.array([len(self.tokens)], np.int32), 1, token_on_device=True)
        return self._with_state(rows, before)

    def _with_state(
        self,
        rows: ScheduledSequence,
        before: ScheduledSequence | None = None,
        scratch_slots: Iterator[int] | None = None,
    ) -> ScheduledSequence:
        if not self.seat:
            return rows
        lasting = len(rows.tokens) - max(0, rows.wants_logits - 1)
        return rows._replace(
            state=self.seat.use(int(rows.positions[0]), lasting, before.state if before else None, scratch_slots)
        )

    def _rows(self, tokens: Ints, positions: Ints, wanted: int, token_on_device: bool = False) -> ScheduledSequence:
        overflow = self.overflow if self.overflow and positions[0] >= self.overflow.start else None
        return ScheduledSequence(
            tokens,
            positions,
            self.pages,
            wanted,
            self.namespace.long_rope,
            overflow,
            self.policy.adapter,
            token_on_device,
        )

    def append(self, token: int) -> None:
        if self.keys is not self.tokens:
            self.keys.append(self.policy.scope.key(len(self.tokens), token))
        self.tokens.append(token)

    def note_lookup(self) -> None:
        self.looked_up = True

    def skip_tier(self, name: str) -> None:
        """Leave a storage tier out of the next admission."""
        self.skipped_tiers.add(name)

    def note_scored(self, count: int) -> None:
        self._scored = count

    def admit(self, admission: Admission) -> None:
        self.skipped_tiers.clear()
        self.namespace, self.pages, self.computed, cursor, moves, self.overflow, self.lease, self.seat = admission
        self.spans, self.history, self.news = moves
        self.cursors = [cursor]
        self._norms = cursor.norms
        self.exact &= cursor.provenance == Provenance.EXACT
        self.origins = np.zeros(len(self.tokens), dtype=np.uint8)
        self.origins[: self.computed] = Origin.PREFIX
        for span in self.spans:
            self.origins[span.start : span.stop] = Origin.MOVED
        if not self.spans:
            self._report_origins()

    def begin_trial(self, repaired: Ints, trial: FirstPass) -> None:
        """Start a first pass over the new tokens and these moved ones. The trial's positions are not `pending`."""
        self.origins[repaired] = Origin.REPAIRED
        self.trial = trial
        self._todo = np.setdiff1d(self._not_kept(), trial.positions, assume_unique=True)

    def end_trial(self, again: NDArray[np.integer]) -> None:
        """Leave these positions to be computed in a second pass. With none, the first one has been final."""
        self.trial = None
        self.was_fresh = not len(again)
        # Every row of the first pass that came after a kept token has seen it, and so is inexact too.
        inexact = np.logical_or.accumulate(self.origins == Origin.MOVED)
        inexact[again] = False
        self.origins[again[self.origins[again] == Origin.MOVED]] = Origin.REPAIRED
        self._settle(again.astype(np.int32), inexact)

    def apply_repair(self, positions: NDArray[np.integer]) -> None:
        """Mark these moved tokens to be computed again, with the new ones."""
        self.origins[positions] = Origin.REPAIRED
        self._settle(self._not_kept(), self.origins == Origin.MOVED)

    def _not_kept(self) -> Ints:
        return self.computed + np.flatnonzero(self.origins[self.computed :] != Origin.MOVED).astype(np.int32)

    def _settle(self, todo: Ints, inexact: NDArray[np.bool_]) -> None:
        """Fix what is left to compute, and end the published prefix at the first `inexact` position."""
        self._report_origins()
        prefix = self.cursors[0]
        self._todo, self.computed = (todo, int(todo[0])) if len(todo) else (None, len(self.origins))
        if not inexact.any():
            self.spans = ()
            prefix.limit = NO_LIMIT
            return
        self.spans = ()
        self.exact = False
        prefix.limit = int(inexact.argmax())
        edges = np.flatnonzero(np.diff(self.origins == Origin.NEW, prepend=False)).tolist()
        for start, limit in zip(edges[::2], [*edges[1::2], NO_LIMIT], strict=True):  # the last token is always new
            if start >= prefix.limit and limit - start >= MIN_SPAN:
                cursor = PublishCursor(prefix.root, Provenance.MOVED, start, limit, norms=self._norms)
                cursor.published, cursor.long_rope = start + MIN_SPAN - 1, prefix.long_rope  # less is never found
                self.cursors.append(cursor)

    def add_pages(self, pages: Iterable[int]) -> None:
        self.pages.extend(pages)

    def advance(self, positions: Ints, norms: NDArray[np.float32] | float = 0.0) -> None:
        """Record that the first of the `pending` positions have been computed."""
        self._norms.frombytes(bytes(4 * max(0, int(positions[-1]) + 1 - len(self._norms))))
        np.frombuffer(self._norms, dtype=np.float32)[positions] = norms
        rest = self._todo[len(positions) :] if self._todo is not None else positions[:0]
        if self.trial:
            self._todo = rest
            self.computed = min(int(positions[-1]) + 1, self.spans[0].start)
            return
        self._todo, self.computed = (rest, int(rest[0])) if len(rest) else (None, int(positions[-1]) + 1)

    def advance_by_one(self, norm: float = 0.0) -> None:
        """Record that the next token of the answer has been computed."""
        self._norms.frombytes(bytes(4 * max(0, self.computed - len(self._norms))))
        self._norms.append(norm)
        self._todo = None
        self.computed = self.computed + 1

    def rewind(self) -> None:
        """Make the last token pending again, if its logits have been lost."""
        self.computed = min(self.computed, len(self.tokens) - 1)

    def _report_origins(self) -> None:
        """Update `prompt_origins`. A sequence that is admitted again finds its own work, and that is not reuse."""
        if self.answering:
            return
        earlier = self.prompt_origins
        self.prompt_origins = (
            np.where(_reused(earlier), self.origins, earlier) if self._was_admitted else self.origins.copy()
        )
        self._was_admitted = True
