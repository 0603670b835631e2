"""Continuous batching: decides which rows go into each step, and runs it."""

from __future__ import annotations

import itertools
import traceback
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost_triton import device as devices
from kvboost_triton.cache.chunk import common_length
from kvboost_triton.complaints import Complaints
from kvboost_triton.model.runner import Runner
from kvboost_triton.model.sampling import Choice, Draw
from kvboost_triton.model.step import Rows, Step
from kvboost_triton.options import EngineOptions
from kvboost_triton.reuse.fetch import CacheChanged
from kvboost_triton.reuse.manager import Memory
from kvboost_triton.reuse.repair import Repair
from kvboost_triton.runtime import stats
from kvboost_triton.runtime.pressure import Pressure
from kvboost_triton.runtime.request import Placement, Request
from kvboost_triton.runtime.speculation import Source, Speculator
from kvboost_triton.runtime.turns import Turns

Plan = dict[Request, Rows]
# The most prompt tokens in a step that others are decoding in: enough to keep the device busy, and no more.
ROWS_BESIDE_DECODES = {"cuda": 512, "mps": 256, "cpu": 128}


def _order(entry: tuple[Request, Rows]) -> tuple[bool, bool]:
    return entry[1].overflow is not None, len(entry[1].tokens) > 1


class Scheduler:
    """Owns all of an engine's mutable state. Only one thread may use it."""

    def __init__(
        self,
        model: Runner,
        options: EngineOptions,
        ends_clause: Callable[[int], bool],
        draft_model: Source | None,
    ) -> None:
        self.model, self.options = model, options
        self.memory = Memory(model, options, ends_clause)
        self.repair = Repair(model, options, self.memory.counts)
        config = options.speculative_config
        self.speculator = Speculator(model, self.memory, draft_model, config.draft_k) if config else None
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Placement] = {}  # oldest first
        self._pressure = Pressure(self.memory.pool.size)
        self._complain, self.turns = Complaints(), Turns(model)
        self._at_stake: list[Request] = []  # whose work is on the device, and how many rows that is
        self._rows = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or any(tier.busy for tier in self.memory.store.behind))

    def step(self) -> None:
        if self.model.shared.were_written():
            if self.model.spec.copies_weights:
                raise RuntimeError(
                    "the model's weights have changed, and some of the engine's are copies: make a new one"
                )
            self._complain("weights", "the model's weights have changed, so what was cached before is no longer used")
            self.memory.start_afresh()
            for request in reversed(list(self.running)):
                self._set_aside(request)
        try:
            if plan := self._plan():
                self._at_stake, self._rows = list(plan), sum(len(rows.tokens) for rows in plan.values())
                if self.speculator:
                    self.speculator.extend(plan, self.running, self._pressure.rows - self._rows)
                    self._rows = sum(len(rows.tokens) for rows in plan.values())
                self._run(dict(sorted(plan.items(), key=_order)))
                self._pressure.succeeded()
        except Exception as error:  # the pages that the step wrote are not published, so the cache is sound
            if not self._at_stake or devices.is_lost(self.model.spec.device):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
            if not (isinstance(error, torch.OutOfMemoryError) and self._give_way()):
                for request in self._at_stake:
                    self._end(request, error)
        self._at_stake = []
        self.memory.store.trim()
        self.turns.sweep(self.running, self.waiting)
        for tier in self.memory.store.behind:
            if tier.busy and not (self.running or self.waiting):
                tier.wait()
            tier.pump()

    def cancel(self, request: Request) -> None:
        self._end(request)
        self.memory.store.trim()

    def flush(self) -> None:
        for request, place in self.running.items():
            self.memory.publish(request, place)
        for tier in self.memory.store.behind:
            tier.flush()

    def close(self) -> None:
        for request in [*self.running, *self.waiting]:
            self.cancel(request)
        self.flush()

    def free(self) -> None:
        """Let go of all memory now, since a traceback that a caller keeps could hold it for good."""
        self.memory.store.close()
        self.model.close()
        if self.speculator:
            self.speculator.source.close()

    def reset(self) -> None:
        self.memory.reset()
        if self.speculator:
            self.speculator.source.reset()

    def _give_way(self) -> bool:
        """Prepare to try again with less memory, if that is possible."""
        before = self.memory.pool.size
        if (pages := self._pressure.failed(self._rows, before)) is None:
            return False
        self.memory.counts["out_of_memory_retries"] += 1
        for request, place in reversed(list(self.running.items())):
            if pages < before or place.computed == len(request.tokens):  # the latter has lost its logits
                self._set_aside(request)
        if pages < before:
            self.memory.shrink(pages)
            self._complain(
                "pool", f"{self.model.spec.device} ran out of memory, so the pool of {before} pages has shrunk"
            )
        devices.release_cached(self.model.spec.device)
        return True

    def _plan(self) -> Plan:
        for request, place in list(self.running.items()):
            if request in self.running and self.model.spec.uses_long_rope(len(request.tokens)) != place.long_rope:
                self._set_aside(request)  # its KV belongs to the other regime
            while request in self.running and not self.memory.grow(request, place):
                self._set_aside(next(reversed(self.running)))
                self.memory.counts["preemptions"] += 1

        self.turns.next(self.running or list(itertools.islice(self.waiting, 1)))
        held: list[Request] = []
        try:
            return self._spend(held)
        finally:
            self.waiting.extendleft(reversed(held))

    def _spend(self, held: list[Request]) -> Plan:
        """Share out a step's rows, oldest request first. A long prompt leaves a quarter to those behind it."""
        room = self._pressure.rows
        most = budget = min(self.options.prefill_chunk_size or self.model.spec.max_step_rows or room, room)
        shared = not self.model.spec.streams_layers  # where every step is slow, fewer are better for everyone
        if shared and any(request.answering for request in self.running):
            budget = min(budget, ROWS_BESIDE_DECODES[self.model.spec.device.type])
        plan, queue, reserve = Plan(), deque(self.running), budget // 4 * shared
        while room and (queue or (budget and self._admit(queue, held))):
            request = queue.popleft()
            place = self.running[request]
            if request.adapter is not self.turns.adapter:
                continue
            if request.answering and place.computed == len(request.tokens) - 1:
                plan[request], room = place.rows_ahead(request), room - 1
                continue
            if place.spans and budget and self.repair.can_choose(place):
                self._at_stake, self._rows = [request], min(most, len(request.tokens))
                self.repair.choose(request, place, most)
                self._at_stake = []
                self.memory.settle(request, place)
            positions = place.pending(request)
            if len(positions) > 1:  # a decode row does not wait for the budget
                crowded = len(positions) > most and (self.waiting or not all(own.answering for own in queue))
                positions = positions[: min(budget - reserve if crowded and budget > reserve else budget, room)]
                budget -= len(positions)
            if len(positions):
                plan[request] = place.rows(request, positions)
                room -= len(positions)
            elif place.computed == len(request.tokens):
                self._prompt_read(request)
        return plan

    def _admit(self, queue: deque[Request], held: list[Request]) -> bool:
        """Move the next waiting request to `queue`, passing over to `held` those that gain by waiting."""
        while self.waiting and len(self.running) + len(held) < self.options.max_batch_size:
            request = self.waiting[0]
            place, prefix = self.memory.look_up(request)
            if request.uses_cache and self._is_being_computed(request, place.root, prefix.length):
                held.append(self.waiting.popleft())
                continue
            self._at_stake, self._rows = [request], len(request.tokens)
            others = list(itertools.islice(self.waiting, 1, self.options.max_batch_size))
            try:
                # A spare page for each running request keeps a newcomer from being preempted at once.
                placed = self.memory.place(request, place, prefix, len(self.running), others)
            except CacheChanged:
                self._at_stake = []
                continue
            self._at_stake = []
            if not placed and place.overflow and any(other.overflow for other in self.running.values()):
                held.append(self.waiting.popleft())  # shorter requests need not wait behind it
                continue
            if placed:
                self.running[self.waiting.popleft()] = place
                queue.append(request)
            return placed
        return False

    def _is_being_computed(self, request: Request, root: bytes, cached: int) -> bool:
        """Whether a running request is about to publish more of this one's prefix."""
        size = self.model.pool.page_size
        for other, place in self.running.items():
            if not other.uses_cache or place.root != root or place.computed >= cached + size:
                continue
            # A wait is worth a page, or the rest of a prefix that the other is in the middle of.
            wanted = cached + (1 if other.cached_tokens < cached else size)
            coming = place.computed < wanted <= place.chains[0].limit
            if coming and common_length(request.reusable[:wanted], other.tokens) == wanted:
                return True
        return False

    def _run(self, plan: Plan) -> None:
        draws = [
            Draw(request.sampler, rows.tokens[1 : 1 + ahead].tolist() if ahead else (), not request.answering)
            for request, rows in plan.items()
            for ahead in range(rows.wants_logits)
        ]
        norms, choices, replayed = self.model.launch(Step(list(plan.values()), draws, self.turns.adapter)).wait()
        self.memory.counts["graph_steps"] += replayed
        self.memory.counts["computed_tokens"] += len(norms)
        self.memory.counts["overflow_tokens"] += sum(len(rows.tokens) for rows in plan.values() if rows.overflow)
        norms, chosen, start = np.minimum(norms, 1e30), iter(choices), 0
        all_sound = not np.isnan(norms).any() and all(choice.token >= 0 for choice in choices)
        for request, rows in plan.items():
            own, own_norms = list(itertools.islice(chosen, rows.wants_logits)), norms[start : start + len(rows.tokens)]
            start += len(rows.tokens)
            if not all_sound and (np.isnan(own_norms).any() or any(choice.token < 0 for choice in own)):
                self._not_finite(request, rows)
            elif request.answering and len(own) == len(rows.tokens):
                self._decoded(request, rows.tokens[1:].tolist(), own, own_norms.tolist())
            else:
                self._read(request, rows, own, own_norms)
            if request.finish_reason and request in self.running:
                self._finish(request)

    def _read(self, request: Request, rows: Rows, choices: list[Choice], norms: NDArray[np.float32]) -> None:
        place = self.running[request]
        place.advance(rows.positions, norms)
        self.memory.publish(request, place)
        if place.computed == len(request.tokens) and not request.answering:
            self._prompt_read(request)
        for choice in choices:
            request.accept(choice)

    def _decoded(self, request: Request, draft: list[int], choices: list[Choice], norms: list[float]) -> None:
        """Rejected rows stay past `computed`, where nothing reads or publishes them and later rows write over them."""
        place, accepted = self.running[request], 0
        for choice, norm in zip(choices, norms, strict=True):
            place.advance_by_one(norm)
            if place.computed % self.options.chunk_size == 0:
                self.memory.publish(request, place)
            request.accept(choice)
            if accepted == len(draft) or draft[accepted] != choice.token or request.finish_reason:
                break
            accepted += 1
        if draft and self.speculator:
            self.speculator.note(request, len(draft), accepted)

    def _not_finite(self, request: Request, rows: Rows) -> None:
        if rows.wants_logits > 1 and self.speculator:  # the draft may be to blame
            self.speculator.give_up(request)
            return
        hint = "; bfloat16 has a wider range" if self.model.spec.dtype == torch.float16 else ""
        self._finish(
            request, FloatingPointError(f"the model produced NaN or infinity in {self.model.spec.dtype}{hint}")
        )

    def _prompt_read(self, request: Request) -> None:
        stats.count_prompt(self.memory.counts, request, self.options.chunk_size)
        if not request.generates:
            request.finish_reason = "length"
            self._finish(request)

    def _set_aside(self, request: Request) -> None:
        """Back to the head of the queue. What is still cached when its turn comes is not computed again."""
        self._leave(request, publish=True)
        self.waiting.appendleft(request)

    def _leave(self, request: Request, publish: bool) -> Placement | None:
        if place := self.running.pop(request, None):
            self.memory.release(request, place, publish=publish)
        if self.speculator:
            self.speculator.forget(request)
        return place

    def _end(self, request: Request, error: Exception | None = None) -> None:
        """Finish a request early, wherever it is."""
        if not request.channel.outcome.done():
            if request in self.waiting:
                self.waiting.remove(request)
            self._finish(request, error)

    def _finish(self, request: Request, error: Exception | None = None) -> None:
        place = self._leave(request, publish=error is None)
        if place and not request.generates:
            self.memory.store.trim()
            request.chunks_stored = len(self.memory.store.match(place.root, request.tokens).chunks)
        try:
            outcome = error or request.result()
        except Exception as failure:  # the tokenizer's, on the last of the text
            outcome = failure
        request.sampler.release()
        request.adapter = None
        request.channel.close(outcome)
