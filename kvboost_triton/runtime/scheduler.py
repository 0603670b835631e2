"""Owns the queues of requests. Each step is planned, launched and committed.

While the device runs a step, the next one is planned and launched behind it. Only what is committed is published.
"""

from __future__ import annotations

import contextlib
import itertools
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future

import torch

from kvboost_triton import device as devices
from kvboost_triton.layers.lora import Adapter
from kvboost_triton.log import WarnOnce
from kvboost_triton.model import graphs
from kvboost_triton.model.probes import Probe
from kvboost_triton.model.runner import Runner
from kvboost_triton.model.step import StepResult
from kvboost_triton.options import EngineOptions
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.runtime import fairness
from kvboost_triton.runtime.batching import Batcher, Queue, Schedule
from kvboost_triton.runtime.commit import Committer
from kvboost_triton.runtime.fairness import WaitingQueue
from kvboost_triton.runtime.inflight import InFlightStep
from kvboost_triton.runtime.oom import OomBackoff
from kvboost_triton.runtime.request import Request
from kvboost_triton.runtime.stepwise import StepwiseRequest
from kvboost_triton.speculative.speculator import DraftSource, Speculator


class Scheduler:
    """Takes requests from their submission to their end. Only the worker's thread may call it."""

    def __init__(
        self, runner: Runner, cache: CacheManager, options: EngineOptions, draft_model: DraftSource | None
    ) -> None:
        self.runner = runner
        self.cache = cache
        config = options.speculative_config
        self.speculator = Speculator(runner.spec, cache, draft_model, config.draft_k) if config else None
        # These two are ordered sets, with the oldest request first.
        self.fetching: dict[Request, None] = {}  # they hold pages, which a storage tier has yet to fill
        self.running: dict[Request, None] = {}
        self.waiting = WaitingQueue(self.running)
        self._stepwise: set[StepwiseRequest] = set()  # those of all three that pause for their caller
        self.adapters: dict[str, Adapter] = {}
        self._held: set[Adapter] = set()  # those that have slots in the runner
        self._flights: deque[InFlightStep] = deque()  # at most one between two calls of `step`
        self._committer = Committer(runner.spec, cache, self.speculator)
        self._committed_at = 0.0
        self.batcher = Batcher(runner.spec, options, cache)
        self._oom_backoff = OomBackoff(runner.pool.size)
        self._max_batch_size = options.max_batch_size
        self._warn_once = WarnOnce()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.fetching or self.running or self._flights or self.cache.store.busy)

    def step(self) -> bool:
        """Plan, launch and commit. False if there was nothing to do but to wait for storage."""
        self._check_weights()
        if not self._can_overlap():
            self.drain()
        in_flight = self._flights[0] if self._flights else None
        plan = self.batcher.next_step(*self._queues(), self._oom_backoff.rows, in_flight, self.waiting.tenants)
        if self._stepwise and self._make_room_from_paused(plan):
            return True
        if in_flight and plan.preempted:  # the step under way may yet free some pages
            self.drain()
            return True
        self._update_queues(plan)
        if plan.probe:
            self._run_probe(*plan.probe)
        elif plan.rows:
            self._run_step(plan)
        else:
            self.drain()
        if plan.blocked:
            self._give_way_to(plan.blocked)
        self._drop_unloaded_adapters()
        if not plan.preempted:  # which first gets the chance to take its own text back, before that is evicted
            self.cache.poll()
        return bool(in_flight) or not plan.is_empty or self.cache.has_fetched

    def drain(self) -> None:
        """Wait for the step under way, if there is one, and commit it."""
        while self._flights:
            self._commit(self._flights.popleft())

    def capture_graphs(self) -> None:
        """Capture every graph ahead of its use. Nothing may have been cached yet."""
        assert not (self.running or self.fetching or self.cache.store.in_memory)
        self._restack(self._adapters_in_use())
        self.runner.capture_graphs()
        if self.speculator:
            self.speculator.source.capture_graphs()

    def submit(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.waiting.append(request)
            if isinstance(request, StepwiseRequest):
                self._stepwise.add(request)

    def resume(self, tokens: Mapping[StepwiseRequest, int]) -> None:
        """Give paused requests the tokens that their caller has chosen."""
        for request, token in tokens.items():
            if request in self._stepwise:
                request.resume(token)
                if request.finish_reason:
                    self._finish(request)
        self._preempt_across_rope_regimes()

    def cancel_stepwise(self) -> None:
        for request in list(self._stepwise):
            self.cancel(request)

    def invalidate_cache(self) -> None:
        """Use no KV that has been computed so far. Call it when the shared weights have changed."""
        self.drain()
        self.runner.shared.were_written()
        self.cache.start_afresh()
        for request in reversed([*self.running, *self.fetching]):
            self._preempt(request)

    def cancel(self, request: Request) -> None:
        if request in self.running:
            self.drain()
        self._finish(request)
        self.cache.store.trim()

    def name_adapter(self, name: str, adapter: Adapter | None) -> None:
        """Give a name to an adapter, or to none. The one that had it is freed once its last request has ended."""
        if adapter:
            self.adapters[name] = adapter
        else:
            self.adapters.pop(name, None)

    def flush(self) -> list[Future[None]]:
        """Publish all that has been computed. Returns what tells when the storage tiers have written it."""
        for request in self.running:
            self.cache.publish(request.sequence)
        return [tier.flush() for tier in self.cache.store.storage_tiers]

    def reset(self) -> list[Future[None]]:
        if self.speculator:
            self.speculator.source.reset()
        return self.cache.reset()

    def close(self) -> list[Future[None]]:
        """Cancel every request, and flush."""
        for request in [*self.running, *self.fetching, *self.waiting]:
            self.cancel(request)
        self.drain()
        return self.flush()

    def free(self) -> None:
        """Let go of all memory now, since a traceback that a caller keeps could hold it for good."""
        self.cache.store.close()
        self.runner.close()
        if self.speculator:
            self.speculator.source.close()

    def _check_weights(self) -> None:
        """Follow a change of the weights that comes in the middle of a request."""
        if not self.runner.shared.were_written():
            return
        self.invalidate_cache()
        if self.runner.spec.copies_weights:  # which only the next call brings up to date
            for request in list(self.waiting):
                self._finish(request, RuntimeError("the model's weights have changed in the middle of this request"))

    def _paused(self) -> set[StepwiseRequest]:
        return {request for request in self._stepwise if request.is_paused}

    def _queues(self) -> tuple[Queue, Queue, Queue]:
        """Return the running, fetching and waiting requests, without those that are paused."""
        paused = self._paused()
        if not paused:
            return self.running, self.fetching, self.waiting
        running = [request for request in self.running if request not in paused]
        waiting = [request for request in self.waiting if request not in paused]
        # The batcher does not know that the paused ones keep their places in the batch.
        places = self._max_batch_size - len(self.running) - len(self.fetching)
        return running, self.fetching, waiting[: max(0, places)]

    def _make_room_from_paused(self, plan: Schedule) -> bool:
        """Preempt a paused request in place of another, or if another, for which its caller may wait, cannot start."""
        paused = self._paused()
        is_stuck = plan.is_empty and not self.fetching and any(request not in paused for request in self.waiting)
        victims = [request for request in self.running if request in paused] if is_stuck or plan.preempted else []
        if victims:
            self._preempt(victims[-1])
            self.cache.counts["preemptions"] += 1
        return bool(victims)

    def _give_way_to(self, blocked: Request) -> None:
        """Preempt a request of a tenant that has more than its share of the batch."""
        if fairness.victim_for(blocked, self.running):
            self.drain()
            if victim := fairness.victim_for(blocked, self.running):
                self._preempt(victim)
                self.cache.counts["preemptions"] += 1

    def _update_queues(self, plan: Schedule) -> None:
        for request in plan.admitted:
            self.fetching.pop(request, None)
            self.waiting.discard(request)
            self.running[request] = None
        for request in plan.fetching:
            self.waiting.discard(request)
            self.fetching[request] = None
        for request in reversed(plan.missed):
            self._preempt(request)
        if plan.complete:
            self._committer.prompt_read(plan.complete)
            self._finish(plan.complete)
        if plan.preempted:
            self._preempt(plan.preempted)
            self.cache.counts["preemptions"] += 1
        if plan.failure:
            request, error = plan.failure
            self._fail([request], error, len(request.sequence.tokens))

    def _run_probe(self, request: Request, probe: Probe) -> None:
        self.drain()
        if request not in self.running:
            return
        sequence = request.sequence
        most = self.batcher.prefill_rows(self._oom_backoff.rows)
        with self._failing([request], lambda: min(most, len(sequence.tokens))):
            self._hold_adapters([request])
            scores = self.runner.probe(probe).wait()
            self.cache.counts["probed_tokens"] += probe.tokens
            sequence.apply_repair(self.cache.repair.choose(sequence, scores))

    def _run_step(self, plan: Schedule) -> None:
        """Launch the forward pass, commit the step before it meanwhile, and only then launch the sampling."""
        with self._failing(plan.rows, lambda: plan.row_count):
            self._hold_adapters(plan.rows)
            if self.speculator:
                drafting = {request: rows for request, rows in plan.rows.items() if request not in self._stepwise}
                plan.rows |= self.speculator.draft(drafting, self._draft_room(plan.row_count))
            in_flight = InFlightStep(plan.rows, plan.drift)
            launched = self.runner.launch(in_flight.step)
            self._flights.append(in_flight)
            if len(self._flights) > 1:
                self._commit(self._flights.popleft())
            if in_flight in self._flights:
                in_flight.pending = self.runner.sample(in_flight.step, launched)
        if not self._can_overlap():
            self.drain()

    def _draft_room(self, rows: int) -> int:
        """Drafts do not take a step past the largest graph."""
        fits = self.runner.graphs and rows <= graphs.MOST_ROWS
        return min(self._oom_backoff.rows, graphs.MOST_ROWS if fits else self._oom_backoff.rows) - rows

    def _can_overlap(self) -> bool:
        """Whether a step is under way that the next can be launched behind. A draft would need its tokens."""
        if not self._flights or self.speculator or self._stepwise or not self.runner.can_feed:
            return False
        (in_flight,) = self._flights
        return bool(in_flight.pending and in_flight.pending.download.under_way and in_flight.is_predictable)

    def _commit(self, in_flight: InFlightStep) -> None:
        """Wait for a step, and end the requests that it ends."""
        if in_flight.pending is None:  # its sampling failed, so its rows are computed again
            return
        with self._failing(in_flight.parts.keys() - in_flight.dropped, lambda: in_flight.row_count):
            try:
                self._take_in(in_flight, in_flight.pending.wait())
            except Exception:  # the step behind it may have written over the states that it began with
                for seat in filter(None, (request.sequence.seat for request in in_flight.parts)):
                    seat.spoil()
                raise
        self._preempt_across_rope_regimes()

    def _preempt_across_rope_regimes(self) -> None:
        for request in list(self.running) if self.runner.spec.long_above is not None else ():
            if self.runner.spec.uses_long_rope(len(request.sequence.tokens)) != request.sequence.namespace.long_rope:
                self._preempt(request)  # its KV belongs to the other regime

    def _take_in(self, in_flight: InFlightStep, result: StepResult) -> None:
        before = self._committed_at
        self._committed_at = time.perf_counter()
        if len(result.norms) > len(result.choices):
            self.cache.deadline.note_prefill(len(result.norms), self._committed_at - max(before, in_flight.started))
        for request, error in self._committer.commit(in_flight, result):
            self._finish(request, error)
        self._oom_backoff.succeeded()

    @contextlib.contextmanager
    def _failing(self, requests: Iterable[Request], rows: Callable[[], int]) -> Iterator[None]:
        """Charge an error in the block to these requests. What it wrote is not published, so the cache is sound."""
        try:
            yield
        except Exception as error:
            self._fail(requests, error, rows())

    def _fail(self, requests: Iterable[Request], error: Exception, rows: int) -> None:
        """End the requests, unless their work of so many rows can be tried again with less memory."""
        if devices.is_lost(self.runner.spec.device):
            raise error
        traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
        self.drain()  # an earlier step counts, and a later one, which is not sampled yet, is thrown away
        if not (isinstance(error, torch.OutOfMemoryError) and self._recover_from_oom(rows)):
            for request in requests:
                self._finish(request, error)

    def _recover_from_oom(self, rows: int) -> bool:
        """Prepare to try again with less memory. False if nothing is left to try."""
        before = self.runner.pool.size
        device = self.runner.spec.device
        if (pages := self._oom_backoff.failed(rows, before)) is None:
            return False
        self.cache.counts["out_of_memory_retries"] += 1
        for request in reversed([*self.running, *self.fetching]):
            lost_logits = request.sequence.computed == len(request.sequence.tokens)
            # A probe that has failed has written over the stored values that it compares.
            lost_state = request.sequence.seat and request.sequence.seat.is_invalid
            if pages < before or lost_logits or lost_state or request.sequence.trial or request in self.fetching:
                self._preempt(request)
        if pages < before:
            self.cache.shrink(pages)
            self._warn_once("pool", f"{device} ran out of memory, so the pool of {before} pages has shrunk")
        devices.release_cached(device)
        return True

    def _preempt(self, request: Request) -> None:
        """Send a request back to the head of the queue. What is still cached at its turn is not computed again."""
        self._leave(request, publish=True)
        self.waiting.prepend(request)

    def _leave(self, request: Request, publish: bool) -> None:
        self.waiting.discard(request)
        self.fetching.pop(request, None)
        self.cache.abandon(request.sequence)
        if request in self.running:
            del self.running[request]
            for in_flight in self._flights:
                in_flight.dropped.add(request)
            self.cache.release(request.sequence, publish=publish, finished=request.finish_reason is not None)
        if self.speculator:
            self.speculator.forget(request)

    def _finish(self, request: Request, error: Exception | None = None) -> None:
        """End a request, wherever it is, unless it has ended already."""
        if request.channel.outcome.done():
            return
        sequence = request.sequence
        root = request.sequence.namespace.root
        was_running = request in self.running
        self._stepwise.discard(request)
        try:
            self._leave(request, publish=error is None)
            if was_running and not sequence.policy.generates:
                self.cache.store.trim()
                request.chunks_stored = len(self.cache.store.match(root, sequence.keys).chunks)
        finally:
            request.finish(error)

    def _adapters_in_use(self) -> set[Adapter]:
        requests = itertools.chain(self.running, self.fetching, self.waiting)
        return {*self.adapters.values(), *(request.adapter for request in requests if request.adapter)}

    def _hold_adapters(self, requests: Iterable[Request]) -> None:
        """Give all adapters slots, if one that these requests need has none."""
        if any(request.sequence.policy.adapter not in self.runner.adapters.slots for request in requests):
            self._restack(self._adapters_in_use())

    def _drop_unloaded_adapters(self) -> None:
        if self._held.difference(self.adapters.values()) and self._held - self._adapters_in_use():
            self._restack(set())

    def _restack(self, adapters: set[Adapter]) -> None:
        self._held = set()
        self.runner.hold_adapters(adapters)
        self._held = adapters
