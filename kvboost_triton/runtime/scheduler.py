"""Continuous batching: decides which rows go into each step, and runs it."""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import Callable

import torch

from kvboost_triton.cache.chunk import common_length
from kvboost_triton.model.paged import PagedModel, Rows
from kvboost_triton.options import EngineOptions
from kvboost_triton.runtime.memory import Memory
from kvboost_triton.runtime.repair import Repair
from kvboost_triton.runtime.request import Placement, Request
from kvboost_triton.runtime.sampling import sample

Plan = list[tuple[Request, Rows]]


class Scheduler:
    """Owns all of an engine's mutable state. Only one thread may use it."""

    def __init__(self, model: PagedModel, options: EngineOptions, ends_clause: Callable[[int], bool]) -> None:
        self.model, self.options = model, options
        self.memory = Memory(model, options, ends_clause)
        self.repair = Repair(model, options, self.memory.counts)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Placement] = {}  # oldest first

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self) -> None:
        if plan := self._plan():
            try:
                self._run(plan)
            except Exception as error:  # the pages that the step wrote are not published, so the cache is sound
                self._fail([request for request, _ in plan], error)
        self.memory.store.trim()

    def cancel(self, request: Request) -> None:
        if request.channel.outcome.done():
            return
        if request not in self.running:
            self.waiting.remove(request)
        self._finish(request)
        self.memory.store.trim()

    def _plan(self) -> Plan:
        for request, place in list(self.running.items()):
            if request in self.running and self.model.uses_long_rope(len(request.tokens)) != place.long_rope:
                self._set_aside(request)  # its KV belongs to the other regime
            while request in self.running and not self.memory.grow(request, place):
                self._set_aside(next(reversed(self.running)))
                self.memory.counts["preemptions"] += 1

        budget = self.options.prefill_chunk_size or self.model.context_length * self.options.max_batch_size
        plan: Plan = []
        queue, held = deque(self.running), list[Request]()
        while queue or (budget and self._admit(queue, held)):
            request = queue.popleft()
            place = self.running[request]
            if place.spans and budget and self.repair.can_choose(place):
                try:
                    self.repair.choose(request, place)
                except Exception as error:
                    self._fail([request], error)
                    continue
                self.memory.settle(request, place)
            positions = place.pending(request)
            if len(positions) > 1:  # a decode row is never kept waiting
                positions = positions[:budget]
                budget -= len(positions)
            if len(positions):
                plan.append((request, place.rows(request, positions)))
            elif place.computed == len(request.tokens):
                self._prompt_read(request)
        self.waiting.extendleft(reversed(held))
        return sorted(plan, key=lambda entry: len(entry[1].tokens) > 1)

    def _admit(self, queue: deque[Request], held: list[Request]) -> bool:
        """Move the next waiting request to `queue`, passing over to `held` those that gain by waiting."""
        while self.waiting and len(self.running) + len(held) < self.options.max_batch_size:
            request = self.waiting[0]
            place, prefix = self.memory.look_up(request)
            if request.uses_cache and self._is_being_computed(request, place.root, prefix.length):
                held.append(self.waiting.popleft())
                continue
            # A spare page for each running request keeps a newcomer from being preempted at once.
            try:
                if not self.memory.place(request, place, prefix, spare=len(self.running)):
                    return False
            except Exception as error:  # in a copy on the device
                self.running[self.waiting.popleft()] = place
                self._fail([request], error)
                continue
            self.running[self.waiting.popleft()] = place
            queue.append(request)
            return True
        return False

    def _is_being_computed(self, request: Request, root: bytes, cached: int) -> bool:
        """Whether a running request is about to publish more of this one's prefix."""
        own = request.reusable
        for other, place in self.running.items():
            # A wait is worth a page, or the rest of a prefix that the other is in the middle of.
            wanted = cached + (1 if other.cached_tokens < cached else self.model.page_size)
            coming = other.uses_cache and place.root == root and place.computed < wanted <= place.chains[0].limit
            if coming and common_length(own[:wanted], other.tokens) == wanted:
                return True
        return False

    def _run(self, plan: Plan) -> None:
        logits, finite = self.model.step([rows for _, rows in plan])
        tokens = sample(logits, [request.sampler for request, rows in plan if rows.wants_logits])
        tokens = torch.where(logits.amax(-1).isfinite(), tokens, -1)
        on_host = torch.cat([finite.long(), tokens]).cpu().numpy()  # the step's one wait for the device
        self.memory.counts["computed_tokens"] += len(finite)

        sampled, start = iter(zip(on_host[len(finite) :].tolist(), logits, strict=True)), 0
        for request, rows in plan:
            token, own_logits = next(sampled) if rows.wants_logits else (0, None)
            start, sound = start + len(rows.tokens), on_host[start : start + len(rows.tokens)].all()
            if token < 0 or not sound:
                hint = "; bfloat16 has a wider range" if self.model.dtype == torch.float16 else ""
                self._finish(
                    request, FloatingPointError(f"the model produced NaN or infinity in {self.model.dtype}{hint}")
                )
                continue
            place = self.running[request]
            place.advance(rows)
            if not request.answering or len(rows.tokens) > 1 or place.computed % self.options.chunk_size == 0:
                self.memory.publish(request, place)
            if place.computed == len(request.tokens) and not request.answering:
                self._prompt_read(request)
            if own_logits is not None:
                request.accept(token, own_logits)
                if request.finish_reason:
                    self._finish(request)

    def _prompt_read(self, request: Request) -> None:
        self.memory.count(request)
        if not request.generates:
            request.finish_reason = "length"
            self._finish(request)

    def _set_aside(self, request: Request) -> None:
        """Back to the head of the queue. What is still cached when its turn comes is not computed again."""
        self._leave(request, publish=True)
        self.waiting.appendleft(request)

    def _leave(self, request: Request, publish: bool) -> Placement | None:
        if place := self.running.pop(request, None):
            if publish:
                self.memory.publish(request, place)
            self.memory.release(request, place)
        return place

    def _fail(self, requests: list[Request], error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
        for request in requests:
            if request in self.running:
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
        request.channel.close(outcome)
