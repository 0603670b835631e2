"""Continuous batching: decides which rows go into the next step. It runs no forward pass."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.model import graphs
from kvboost_triton.model.probes import Probe
from kvboost_triton.model.step import DriftProbe, ScheduledSequence
from kvboost_triton.options import EngineOptions
from kvboost_triton.repair import first_pass
from kvboost_triton.reuse.admission import Match
from kvboost_triton.reuse.fetch import CacheChanged
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.reuse.sequence import SequenceState
from kvboost_triton.runtime import fairness
from kvboost_triton.runtime.fairness import Tenant, tenant_of
from kvboost_triton.runtime.inflight import InFlightStep
from kvboost_triton.runtime.request import Request

# The rows of a step that has both prompts and decodes: enough to keep the device busy, and no more.
MIXED_ROWS = {"cuda": graphs.MOST_ROWS, "mps": 256, "cpu": 128}
SCORED_ROWS = 256  # in a step. Each has logits for the whole vocabulary
LEAST_ALLOWANCE = 16  # of a step's prompt rows for one tenant, however many others there are
LOOKAHEAD = 256  # the most requests that are passed over because they wait for storage

Queue = Collection[Request]


class _Verdict(Enum):
    ADMITTED = auto()
    AFTER_ANOTHER = auto()  # it waits for another request, and those behind it need not
    AFTER_STORAGE = auto()  # likewise, and it keeps no place in the batch meanwhile
    NO_ROOM = auto()


@dataclass
class Schedule:
    """What the scheduler is to do next. At most one of `complete` to `rows` is set, and then it plans again."""

    admitted: list[Request] = field(default_factory=list)
    fetching: list[Request] = field(default_factory=list)  # they have pages now, and wait for storage to fill them
    missed: list[Request] = field(default_factory=list)  # they were fetching, and have to be looked up again
    complete: Request | None = None  # it generates nothing, and all its text was cached
    preempted: Request | None = None
    blocked: Request | None = field(default=None, compare=False)  # it is next, and finds no room. It goes with any plan
    failure: tuple[Request, Exception] | None = None  # of an admission
    probe: tuple[Request, Probe] | None = None
    rows: dict[Request, ScheduledSequence] = field(default_factory=dict)
    drift: DriftProbe | None = None  # goes with the rows, which are then one request's

    @property
    def is_empty(self) -> bool:
        return self == Schedule()

    @property
    def row_count(self) -> int:
        return sum(len(rows.tokens) for rows in self.rows.values())


class Batcher:
    """Plans steps. It gives sequences pages through the cache, and leaves the queues to the scheduler."""

    def __init__(self, spec: ModelSpec, options: EngineOptions, cache: CacheManager) -> None:
        self._spec = spec
        self._options = options
        self._cache = cache
        self._waits_for = weakref.WeakKeyDictionary[Request, weakref.WeakSet[SequenceState]]()

    def next_step(
        self,
        running: Queue,
        fetching: Queue,
        waiting: Queue,
        row_limit: int,
        in_flight: InFlightStep | None = None,
        waiting_tenants: Collection[Tenant] = (),
    ) -> Schedule:
        """Plan a step of at most `row_limit` rows, to follow the one in `in_flight`. Each queue is in its order."""
        drawing = {
            request for request in running if in_flight and (rows := in_flight.rows_of(request)) and rows.wants_logits
        }
        for request in running:
            if not self._cache.grow(request.sequence, ahead=1 if request in drawing and request.remaining > 1 else 0):
                return Schedule(preempted=fairness.victim(fetching or running))
        plan = Schedule()
        newcomers = self._admit(plan, running, fetching, waiting)
        budget = self._prompt_budget(sum(one.sequence.answering or one in drawing for one in running), row_limit)
        tenants = {*waiting_tenants, *(tenant_of(one) for one in running if not one.sequence.answering)}
        allowance = max(budget // max(1, len(tenants)), LEAST_ALLOWANCE)
        self._share_rows(
            plan, running, newcomers, len(waiting) + len(fetching), row_limit, budget, allowance, in_flight
        )
        if len(running) >= self._options.max_batch_size:
            plan.blocked = self._next_in_line(running, fetching, waiting)
        if plan.probe or plan.failure or plan.complete:
            plan.rows.clear()
        return plan

    def prefill_rows(self, row_limit: int) -> int:
        """The most prompt tokens in one pass."""
        return min(self._options.prefill_chunk_size or self._spec.max_step_rows or row_limit, row_limit)

    def _next_in_line(self, running: Queue, fetching: Queue, waiting: Queue) -> Request | None:
        """Return a request that lacks only a place in a full batch, and for which another would have to give way."""
        for request in fetching:
            if self._cache.is_fetched(request.sequence) and fairness.victim_for(request, running):
                return request
        head = next(iter(waiting), None)
        is_owed = head and fairness.victim_for(head, running)
        return head if head and is_owed and not self._cache.waits_for_storage(head.sequence) else None

    def _may_be_passed(self, request: Request, active: list[SequenceState]) -> bool:
        """Whether other tenants may start ahead of a request that finds no room.

        They may while it would have to wait anyway, for the sequences that it found running. So it cannot starve.
        """
        return not self._waits_for.setdefault(request, weakref.WeakSet(active)).isdisjoint(active)

    def _prompt_budget(self, decodes: int, row_limit: int) -> int:
        if not decodes or self._spec.streams_layers:  # where every step is slow, fewer are better for everyone
            return self.prefill_rows(row_limit)
        usual = MIXED_ROWS[self._spec.device.type]
        return min(self.prefill_rows(row_limit), max(usual - decodes, usual // 2))

    def _share_rows(
        self,
        plan: Schedule,
        running: Queue,
        newcomers: Iterator[Request],
        queued: int,
        room: int,
        budget: int,
        allowance: int,
        in_flight: InFlightStep | None,
    ) -> None:
        """Share out a step's rows, oldest request first. A long prompt leaves a quarter to those behind it.

        Prompts get `budget` rows, and those of one tenant at most `allowance`.
        """
        taken = Counter[Tenant]()
        most = self.prefill_rows(room)
        reserve = 0 if self._spec.streams_layers else budget // 4
        queue = deque(running)
        scratch_slots = self._spare_slots(in_flight)
        while room and (request := queue.popleft() if queue else next(newcomers, None) if budget else None):
            sequence = request.sequence
            launched = in_flight.rows_of(request) if in_flight else None
            if in_flight and launched and launched.wants_logits:
                if request.remaining > 1:
                    plan.rows[request] = sequence.rows_with_token_on_device(in_flight.first_draws[request], launched)
                    room = room - 1
                continue
            if sequence.answering and sequence.computed == len(sequence.tokens) - 1:
                plan.rows[request] = sequence.decode_rows()
                room = room - 1
                continue
            if sequence.spans and not sequence.trial and self._options.measures_drift:
                first_pass.begin(sequence, self._options.overlap_k, most)
            if sequence.trial:
                if budget and not len(sequence.pending()):
                    rows, plan.drift = first_pass.last_step(sequence, self._spec)
                    plan.rows = {request: rows}
                    return
            elif sequence.spans and budget and self._cache.repair.can_choose(sequence):
                if probe := self._cache.repair.probe(sequence, most):
                    plan.probe = request, probe
                    return
                sequence.apply_repair(self._cache.repair.choose(sequence))
            positions = sequence.pending()[len(launched.tokens) if launched else 0 :]
            if len(positions) > 1:  # a decode row does not wait for the budget
                others_wait = queued > len(plan.admitted) or not all(other.sequence.answering for other in queue)
                share = budget - reserve if len(positions) > most and others_wait and budget > reserve else budget
                positions = positions[: min(share, room, allowance - taken[tenant_of(request)])]
                if sequence.is_scoring:
                    positions = positions[: max(0, SCORED_ROWS - sum(len(rows.scored) for rows in plan.rows.values()))]
                if sequence.seat and len(positions):
                    positions = positions[: sequence.seat.reach(int(positions[0]), len(positions), len(scratch_slots))]
                budget -= len(positions)
                taken[tenant_of(request)] += len(positions)
            if len(positions):
                plan.rows[request] = sequence.rows(positions, launched, iter(scratch_slots))
                room = room - len(positions)
                del scratch_slots[: max(0, len(plan.rows[request].state.saves) - 1)]
            elif sequence.computed == len(sequence.tokens):
                plan.complete = request
                return

    def _spare_slots(self, in_flight: InFlightStep | None) -> list[int]:
        """The slots for this step's snapshots. Those of the step under way have not been cached yet."""
        if not self._cache.snapshots:
            return []
        taken = {slot for rows in (in_flight.step.parts if in_flight else ()) for _, slot in rows.state.saves}
        return [slot for slot in self._cache.snapshots.scratch_slots if slot not in taken]

    def _admit(self, plan: Schedule, running: Queue, fetching: Queue, waiting: Queue) -> Iterator[Request]:
        """Yields requests as they become ready to run: first those whose fetch has ended, and then waiting ones."""
        cache = self._cache
        limit = self._options.max_batch_size
        active = [request.sequence for request in running]
        for request in fetching:
            try:
                if len(active) < limit and cache.finish_fetch(request.sequence):
                    yield self._start(request, plan, active)
            except CacheChanged:
                plan.missed.append(request)
            except Exception as error:
                plan.failure = request, error
                return
        if not plan.missed and len(active) < limit:  # one that has missed goes back to the head of the queue first
            yield from self._admit_waiting(plan, running, active, waiting)

    def _admit_waiting(
        self, plan: Schedule, running: Queue, active: list[SequenceState], waiting: Queue
    ) -> Iterator[Request]:
        """Give waiting requests pages, oldest first. Those that wait for storage or for another are passed over."""
        cache = self._cache
        limit = self._options.max_batch_size
        ahead = list(itertools.islice(waiting, LOOKAHEAD + 2 * limit))
        passed = 0
        without_room = set[Tenant]()
        for index, request in enumerate(ahead):
            if len(active) + passed >= limit:
                return
            if tenant_of(request) in without_room:
                continue
            behind = [other.sequence for other in ahead[index + 1 : index + limit]]
            try:
                verdict = self._try_admit(request.sequence, active, behind)
            except Exception as error:
                plan.failure = request, error
                return
            if verdict is _Verdict.NO_ROOM:
                if fairness.victim_for(request, running):
                    plan.blocked = request
                if plan.blocked or not self._may_be_passed(request, active):
                    return
                without_room.add(tenant_of(request))
            elif verdict is _Verdict.AFTER_ANOTHER:
                passed += 1
            elif cache.fetching(request.sequence):
                plan.fetching.append(request)
            elif verdict is _Verdict.ADMITTED:
                yield self._start(request, plan, active)

    def _try_admit(self, sequence: SequenceState, active: list[SequenceState], behind: list[SequenceState]) -> _Verdict:
        cache = self._cache
        while True:
            if cache.waits_for_storage(sequence) or cache.is_being_fetched(match := cache.look_up(sequence)):
                return _Verdict.AFTER_STORAGE
            if self._is_being_computed(sequence, match, active):
                return _Verdict.AFTER_ANOTHER
            try:
                # A spare page for each running request keeps a newcomer from being preempted at once.
                if cache.admit(sequence, match, len(active), behind):
                    return _Verdict.ADMITTED
            except CacheChanged:
                continue
            second_overflow = cache.overflows(sequence) and any(other.overflow for other in active)
            return _Verdict.AFTER_ANOTHER if second_overflow else _Verdict.NO_ROOM

    def _start(self, request: Request, plan: Schedule, active: list[SequenceState]) -> Request:
        self._waits_for.pop(request, None)
        active.append(request.sequence)
        plan.admitted.append(request)
        return request

    def _is_being_computed(self, sequence: SequenceState, match: Match, active: list[SequenceState]) -> bool:
        """Whether a running sequence is about to publish more of this one's prefix."""
        size = self._options.block_size
        cached = match.prefix.length
        for other in active if sequence.uses_cache else ():
            if not other.uses_cache or other.namespace != match.namespace:
                continue
            if other.seat:  # only a snapshot is worth a wait
                mark = next((mark for mark in other.seat.marks if mark >= cached + size), None)
                if mark and sequence.can_take(mark, other):
                    return True
                continue
            if other.computed >= cached + size:
                continue
            # A wait is worth a page, or the rest of a prefix that the other is in the middle of.
            wanted = cached + (1 if other.cached_tokens < cached else size)
            coming = other.computed < wanted <= other.cursors[0].limit
            if coming and sequence.can_take(wanted, other):
                return True
        return False
