"""Owns the queues of requests. Each step is planned, run and committed."""

from __future__ import annotations

import contextlib
import itertools
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost_triton import device as devices
from kvboost_triton.complaints import Complaints
from kvboost_triton.layers.lora import Adapter
from kvboost_triton.model.probes import Probe
from kvboost_triton.model.runner import Runner
from kvboost_triton.model.sampling import Choice
from kvboost_triton.model.step import Rows, Step, StepResult
from kvboost_triton.options import EngineOptions
from kvboost_triton.reuse import trial
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.runtime import stats
from kvboost_triton.runtime.batching import Batcher, Plan
from kvboost_triton.runtime.pressure import Pressure
from kvboost_triton.runtime.request import Request
from kvboost_triton.runtime.speculation import DraftSource, Speculator


class Scheduler:
    """Takes requests from their submission to their end. Only the worker's thread may call it."""

    def __init__(
        self, runner: Runner, cache: CacheManager, options: EngineOptions, draft_model: DraftSource | None
    ) -> None:
        self.runner, self.cache, config = runner, cache, options.speculative_config
        self.speculator = Speculator(runner.spec, cache, draft_model, config.draft_k) if config else None
        # The queues are ordered sets, with the oldest request first.
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.fetching: dict[Request, None] = {}  # they hold pages, which a storage tier has yet to fill
        self.running: dict[Request, None] = {}
        self.adapters: dict[str, Adapter] = {}
        self._used_adapters: set[Adapter] = set()  # those that the runner may refer to
        self.batcher, self._pressure = Batcher(runner.spec, options, cache), Pressure(runner.pool.size)
        self._complain = Complaints()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.fetching or self.running or self.cache.store.busy)

    def step(self) -> bool:
        """Plan, run and commit. False if there was nothing to do but to wait for storage."""
        self._check_weights()
        plan = self.batcher.next_step(self.running, self.fetching, self.waiting, self._pressure.rows)
        self._update_queues(plan)
        if plan.probe:
            self._run_probe(*plan.probe)
        elif plan.rows:
            with self._failing(plan.rows, lambda: plan.row_count):
                if self.speculator:
                    plan.rows |= self.speculator.draft(plan.rows, self._pressure.rows - plan.row_count)
                requests, step = plan.to_step()
                started, result = time.perf_counter(), self.runner.launch(step).wait()
                if len(result.norms) > len(result.choices):
                    self.cache.patience.note_prefill(len(result.norms), time.perf_counter() - started)
                self._commit(requests, step, result)
                self._pressure.succeeded()
        self._drop_unloaded_adapters()
        if not plan.preempted:  # which first gets the chance to take its own text back, before that is evicted
            self.cache.poll()
        return not plan.is_empty or self.cache.has_fetched

    def submit(self, requests: Iterable[Request]) -> None:
        self.waiting.update(dict.fromkeys(requests))

    def cancel(self, request: Request) -> None:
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
        return self.flush()

    def free(self) -> None:
        """Let go of all memory now, since a traceback that a caller keeps could hold it for good."""
        self.cache.store.close()
        self.runner.close()
        if self.speculator:
            self.speculator.source.close()

    def _check_weights(self) -> None:
        if not self.runner.shared.were_written():
            return
        if self.runner.spec.copies_weights:
            raise RuntimeError("the model's weights have changed, and some of the engine's are copies: make a new one")
        self._complain("weights", "the model's weights have changed, so what was cached before is no longer used")
        self.cache.start_afresh()
        for request in reversed([*self.running, *self.fetching]):
            self._preempt(request)

    def _update_queues(self, plan: Plan) -> None:
        for request in plan.admitted:
            self.running[request] = (self.fetching if request in self.fetching else self.waiting).pop(request)
        for request in plan.fetching:
            self.fetching[request] = self.waiting.pop(request)
        for request in reversed(plan.missed):
            self._preempt(request)
        if plan.complete:
            self._prompt_read(plan.complete)
        if plan.preempted:
            self._preempt(plan.preempted)
            self.cache.counts["preemptions"] += 1
        if plan.failure:
            request, error = plan.failure
            self._fail([request], error, len(request.sequence.tokens))
        if plan.adapter:
            self._used_adapters.add(plan.adapter)

    def _run_probe(self, request: Request, probe: Probe) -> None:
        sequence = request.sequence
        with self._failing(
            [request], lambda: min(self.batcher.prefill_rows(self._pressure.rows), len(sequence.tokens))
        ):
            scores = self.runner.probe(probe, request.adapter).wait()
            self.cache.counts["probed_tokens"] += probe.tokens
            sequence.apply_repair(self.cache.repair.choose(sequence, scores))

    def _commit(self, requests: list[Request], step: Step, result: StepResult) -> None:
        """Give each request its part of a step's result."""
        stats.count_step(self.cache.counts, step, result)
        all_norms, all_choices, start = np.minimum(result.norms, 1e30), iter(result.choices), 0
        all_finite = _finite(all_norms, result.choices)
        for request, rows in zip(requests, step.parts, strict=True):
            norms = all_norms[start : (start := start + len(rows.tokens))]
            choices = list(itertools.islice(all_choices, rows.wants_logits))
            if not all_finite and not _finite(norms, choices):
                self._not_finite(request, rows)
            elif request.sequence.answering and len(choices) == len(rows.tokens):
                self._commit_decode(request, rows.tokens[1:].tolist(), choices, norms.tolist())
            else:
                self._commit_prefill(request, rows, choices, norms, result.stale)
            if request.finish_reason:
                self._finish(request)
        if self.runner.spec.long_above is not None:
            for request in list(self.running):
                if (
                    self.runner.spec.uses_long_rope(len(request.sequence.tokens))
                    != request.sequence.namespace.long_rope
                ):
                    self._preempt(request)  # its KV belongs to the other regime

    def _commit_prefill(
        self,
        request: Request,
        rows: Rows,
        choices: list[Choice],
        norms: NDArray[np.float32],
        stale: NDArray[np.intp] | None,
    ) -> None:
        sequence = request.sequence
        sequence.advance(rows.positions, norms)
        if stale is not None:
            trial.end(sequence, stale)
        self.cache.publish(sequence)
        if sequence.computed < len(sequence.tokens):  # any logits were a first pass's
            return
        if not sequence.answering:
            self._prompt_read(request)
        for choice in choices:
            request.accept(choice)

    def _commit_decode(self, request: Request, draft: list[int], choices: list[Choice], norms: list[float]) -> None:
        """Accept tokens for as long as the draft is right. Rejected rows stay past `computed`, to be written over."""
        sequence, accepted = request.sequence, 0
        for choice, norm in zip(choices, norms, strict=True):
            sequence.advance_by_one(norm)
            if sequence.computed % self.cache.store.chunk_size == 0:
                self.cache.publish(sequence)
            request.accept(choice)
            if accepted == len(draft) or draft[accepted] != choice.token or request.finish_reason:
                break
            accepted += 1
        if draft and self.speculator:
            self.speculator.note(request, len(draft), accepted)

    def _prompt_read(self, request: Request) -> None:
        stats.count_prompt(self.cache.counts, request.sequence, self.cache.store.chunk_size)
        if not request.sequence.policy.generates:
            request.finish_reason = "length"
            self._finish(request)

    def _not_finite(self, request: Request, rows: Rows) -> None:
        if rows.wants_logits > 1 and self.speculator:  # the draft may be to blame
            self.speculator.give_up(request)
            return
        dtype = self.runner.spec.dtype
        hint = "; bfloat16 has a wider range" if dtype == torch.float16 else ""
        self._finish(request, FloatingPointError(f"the model produced NaN or infinity in {dtype}{hint}"))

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
        if not (isinstance(error, torch.OutOfMemoryError) and self._recover_from_oom(rows)):
            for request in requests:
                self._finish(request, error)

    def _recover_from_oom(self, rows: int) -> bool:
        """Prepare to try again with less memory. False if nothing is left to try."""
        before, device = self.runner.pool.size, self.runner.spec.device
        if (pages := self._pressure.failed(rows, before)) is None:
            return False
        self.cache.counts["out_of_memory_retries"] += 1
        for request in reversed([*self.running, *self.fetching]):
            lost_logits = request.sequence.computed == len(request.sequence.tokens)
            # A probe that has failed has written over the stored values that it compares.
            if pages < before or lost_logits or request.sequence.trial or request in self.fetching:
                self._preempt(request)
        if pages < before:
            self.cache.shrink(pages)
            self._complain("pool", f"{device} ran out of memory, so the pool of {before} pages has shrunk")
        devices.release_cached(device)
        return True

    def _preempt(self, request: Request) -> None:
        """Send a request back to the head of the queue. What is still cached at its turn is not computed again."""
        self._leave(request, publish=True)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _leave(self, request: Request, publish: bool) -> None:
        self.waiting.pop(request, None)
        self.fetching.pop(request, None)
        self.cache.abandon(request.sequence)
        if request in self.running:
            del self.running[request]
            self.cache.release(request.sequence, publish=publish, finished=request.finish_reason is not None)
        if self.speculator:
            self.speculator.forget(request)

    def _finish(self, request: Request, error: Exception | None = None) -> None:
        """End a request, wherever it is, unless it has ended already."""
        if request.channel.outcome.done():
            return
        sequence, root, was_running = request.sequence, request.sequence.namespace.root, request in self.running
        self._leave(request, publish=error is None)
        if was_running and not sequence.policy.generates:
            self.cache.store.trim()
            request.chunks_stored = len(self.cache.store.match(root, sequence.tokens).chunks)
        request.finish(error)

    def _drop_unloaded_adapters(self) -> None:
        if unloaded := self._used_adapters.difference(self.adapters.values()):
            unloaded.difference_update(request.adapter for request in [*self.running, *self.fetching, *self.waiting])
        if unloaded:
            self._used_adapters -= unloaded
            for adapter in unloaded:
                self.batcher.forget(adapter)
            self.runner.drop_adapters()


def _finite(norms: NDArray[np.float32], choices: list[Choice]) -> bool:
    return not np.isnan(norms).any() and all(choice.token >= 0 for choice in choices)
