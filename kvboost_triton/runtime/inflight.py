"""A step between its launch and its commit."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping

from kvboost_triton.batch import SHORT_ROWS
from kvboost_triton.model.runner import Pending
from kvboost_triton.model.sampling import SampleRequest
from kvboost_triton.model.step import DriftProbe, ScheduledSequence, Step, StepResult
from kvboost_triton.runtime.request import Request


def _place(rows: ScheduledSequence) -> tuple[bool, ...]:
    """Fed rows come first, then other decodes, then short parts, and rows past the pool last."""
    return rows.overflow is not None, len(rows.tokens) > SHORT_ROWS, len(rows.tokens) > 1, not rows.token_on_device


class InFlightStep:
    """The step, and whose each of its parts is. The next step can be planned from this before its result is known."""

    def __init__(self, planned: Mapping[Request, ScheduledSequence], probe: DriftProbe | None) -> None:
        self.parts = dict(sorted(planned.items(), key=lambda item: _place(item[1])))
        draws = [
            SampleRequest(
                request.sampler,
                rows.tokens[1 - rows.wants_logits :][:ahead].tolist() if ahead else (),
                first=not (request.sequence.answering or rows.token_on_device),
            )
            for request, rows in self.parts.items()
            for ahead in range(rows.wants_logits)
        ]
        self.step = Step(list(self.parts.values()), draws, probe)
        self.started = time.perf_counter()
        firsts = itertools.accumulate((rows.wants_logits for rows in self.step.parts), initial=0)
        self.first_draws = dict(zip(self.parts, firsts, strict=False))
        self.dropped: set[Request] = set()  # they have left since, and their rows are thrown away
        self.pending: Pending[StepResult] | None = None

    @property
    def row_count(self) -> int:
        return sum(len(rows.tokens) for rows in self.step.parts)

    @property
    def is_predictable(self) -> bool:
        """Whether each sequence's next rows follow from these, but for the token that it draws."""
        sequences = (request.sequence for request in self.parts)
        return not any(sequence.spans or sequence.trial or sequence.overflow for sequence in sequences)

    def rows_of(self, request: Request) -> ScheduledSequence | None:
        return None if request in self.dropped else self.parts.get(request)
