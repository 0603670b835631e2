"""Gives each request its part of a step's result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.model.sampling import SampledToken
from kvboost_triton.model.step import ScheduledSequence, StepResult
from kvboost_triton.repair import first_pass
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.reuse.sequence import SequenceState
from kvboost_triton.runtime import stats
from kvboost_triton.runtime.inflight import InFlightStep
from kvboost_triton.runtime.request import Request
from kvboost_triton.speculative.speculator import Speculator


class Committer:
    """Advances sequences, publishes them and accepts their tokens. It leaves the queues to the scheduler."""

    def __init__(self, spec: ModelSpec, cache: CacheManager, speculator: Speculator | None) -> None:
        self._spec = spec
        self._cache = cache
        self._speculator = speculator

    def commit(self, in_flight: InFlightStep, result: StepResult) -> Iterator[tuple[Request, Exception | None]]:
        """Yields each request that this step ends, with its error if it has one."""
        stats.count_step(self._cache.counts, in_flight.step, result)
        all_norms = np.minimum(result.norms, 1e30)
        all_choices = iter(result.choices)
        start = 0
        all_finite = _finite(all_norms, result.choices)
        all_scores = iter(result.scores)
        for request, rows in in_flight.parts.items():
            norms = all_norms[start : (start := start + len(rows.tokens))]
            choices = list(itertools.islice(all_choices, rows.wants_logits))
            scores = list(itertools.islice(all_scores, len(rows.scored))) if rows.scored else []
            if request in in_flight.dropped:
                continue
            if not all_finite and not _finite(norms, choices):
                if error := self._not_finite(request, rows):
                    yield request, error
            elif request.sequence.answering and (len(choices) == len(rows.tokens) or len(choices) > 1):
                self._decode(request, rows, choices, norms.tolist())
            else:
                if scores:
                    request.note_scores(int(rows.positions[0]), scores)
                self._prefill(request, rows, choices, norms, result.stale)
            if request.finish_reason:
                yield request, None

    def prompt_read(self, request: Request) -> None:
        stats.count_prompt(self._cache.counts, request.sequence, self._cache.store.chunk_size)
        if not request.sequence.policy.generates:
            request.finish_reason = "length"

    def _prefill(
        self,
        request: Request,
        rows: ScheduledSequence,
        choices: list[SampledToken],
        norms: NDArray[np.float32],
        stale: NDArray[np.intp] | None,
    ) -> None:
        sequence = request.sequence
        sequence.advance(rows.positions, norms)
        if stale is not None:
            first_pass.end(sequence, stale)
        self._cache.publish(sequence)
        self._cache.keep_state(sequence, rows)
        if sequence.computed < len(sequence.tokens):  # any logits were a first pass's
            return
        if not sequence.answering:
            self.prompt_read(request)
        for choice in choices:
            request.accept(choice)

    def _decode(
        self, request: Request, rows: ScheduledSequence, choices: list[SampledToken], norms: list[float]
    ) -> None:
        """Accept tokens for as long as the draft is right. Rejected rows stay past `computed`, to be written over.

        So do the accepted ones of a recurrent model, whose state has been saved before the draft.
        """
        sequence = request.sequence
        accepted = 0
        known = len(norms) - len(choices) + 1
        draft = rows.tokens[known:].tolist()
        for norm in norms[:known]:
            self._advance(sequence, norm)
        self._cache.keep_state(sequence, rows)
        for choice, norm in zip(choices, norms[known - 1 :], strict=True):
            if accepted and not sequence.seat:
                self._advance(sequence, norm)
            request.accept(choice)
            if accepted == len(draft) or draft[accepted] != choice.token or request.finish_reason:
                break
            accepted += 1
        if draft and self._speculator:
            self._speculator.note(request, len(draft), accepted)

    def _advance(self, sequence: SequenceState, norm: float) -> None:
        sequence.advance_by_one(norm)
        if sequence.computed % self._cache.store.chunk_size == 0:
            self._cache.publish(sequence)

    def _not_finite(self, request: Request, rows: ScheduledSequence) -> Exception | None:
        failure = request.sampler.failure
        request.sampler.failure = None
        if rows.wants_logits > 1 and self._speculator:  # the draft may be to blame
            self._speculator.give_up(request)
            return None
        if failure:
            return failure
        options = request.options
        if options.logits_processor or -np.inf in (options.logit_bias or {}).values():
            return FloatingPointError("no token may be drawn: logit_bias or logits_processor left no finite logit")
        hint = "; bfloat16 has a wider range" if self._spec.dtype == torch.float16 else ""
        return FloatingPointError(f"the model produced NaN or infinity in {self._spec.dtype}{hint}")


def _finite(norms: NDArray[np.float32], choices: list[SampledToken]) -> bool:
    return not np.isnan(norms).any() and all(choice.token >= 0 for choice in choices)
