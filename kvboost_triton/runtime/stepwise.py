"""A request whose caller chooses each token from the logits, as transformers' loop does with its own processors."""

from __future__ import annotations

import queue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.model.sampling import SampledToken
from kvboost_triton.runtime.request import Request


class StepwiseRequest(Request):
    """Pauses at each token's logits, and keeps its pages, until `Scheduler.resume` brings the token."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.sampler.reports_logits = True
        self.is_paused = False
        logits = queue.SimpleQueue[NDArray[np.float32] | None]()
        self._logits = logits
        # The callback holds the queue and not the request, which would make a reference cycle.
        self.channel.outcome.add_done_callback(lambda _: logits.put(None))

    def accept(self, choice: SampledToken) -> None:
        """Hand the logits to the caller. The engine's own choice is dropped."""
        self.is_paused = True
        self._logits.put(choice.logits)

    def resume(self, token: int) -> None:
        self.is_paused = False
        super().accept(SampledToken(token, None, None))

    def next_logits(self) -> NDArray[np.float32] | None:
        """Wait for the logits of the next token, in the caller's thread. Return None if the request has ended."""
        logits = self._logits.get()
        if logits is None:
            self.channel.outcome.result()  # which raises the request's error
        return logits
