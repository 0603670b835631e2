"""Speculative decoding: a decoding request's row is followed by a draft of the tokens that may come next.

The step gives logits for each, and a token is chosen from each in the usual way. The draft counts for as long as it
agrees with those choices, so it changes how many tokens a step yields and never which.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.model.step import ScheduledSequence
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.runtime.request import Request

# What one more row adds to a step's time, as a share of a step of one row.
ROW_COST = {"cpu": 0.1, "mps": 0.1, "cuda": 0.005}
STREAMED_DISCOUNT = 0.05  # on both costs, where a step's time is that of its copies
MARGIN = 0.1  # the gain that a draft has to promise, as a share of its cost, since the costs are estimates
PRIOR_ACCEPTANCE = 0.85  # the share of drafted tokens that is expected to be right, at first
ACCEPTANCE_DECAY = 0.85  # how much of a request's past is left after each draft
FIRST_PAUSE, LONGEST_PAUSE = 4, 128  # in steps without a draft, before one token is tried again


class DraftSource(Protocol):
    cost: float  # of drafting one token, as a share of a step

    def propose(self, wanted: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Draft at most so many tokens for each request."""

    def forget(self, request: Request) -> None: ...
    def capture_graphs(self) -> None: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...


class NgramProposer:
    """Drafts what followed the last time that the text ended as it does now."""

    cost = 0.0
    LONGEST = 8  # match

    def __init__(self, shortest: int = 2) -> None:
        self._shortest = shortest

    def propose(self, wanted: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {request: self._continue(np.array(request.sequence.tokens), count) for request, count in wanted.items()}

    def _continue(self, tokens: np.ndarray, count: int) -> list[int]:
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        matched = 1
        while matched < min(self.LONGEST, len(tokens)):
            longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
            if not len(longer):
                break
            ends = longer
            matched = matched + 1
        if matched < self._shortest:
            return []
        # A short match earns a short draft. One that runs into the text's end is a loop, and goes round again.
        return np.resize(
            tokens[ends[-1] + 1 :][:count], count if matched == self.LONGEST else min(count, matched)
        ).tolist()

    def forget(self, request: Request) -> None: ...
    def capture_graphs(self) -> None: ...
    def reset(self) -> None: ...
    def close(self) -> None: ...


@dataclass
class AcceptanceRate:
    """How a request's recent drafts have fared. It starts out hopeful."""

    right: float = 2 * PRIOR_ACCEPTANCE
    tried: float = 2.0
    rested: int = 0
    pause: float = FIRST_PAUSE

    def length(self, most: int, token_cost: float) -> int:
        """The length of draft that should yield the most tokens for its time."""
        rate = self.right / self.tried
        best = 0
        best_speed = 1.0
        expected = 1.0
        for count in range(1, most + 1):
            expected += rate**count
            if (speed := expected / (1 + count * token_cost * (1 + MARGIN))) > best_speed:
                best = count
                best_speed = speed
        is_too_dear = token_cost * (1 + MARGIN) >= PRIOR_ACCEPTANCE  # a draft model would read the prompt for nothing
        if best or not most or is_too_dear:
            return best
        self.rested += 1
        if self.rested <= self.pause / (1 - token_cost):  # the dearer a try, the rarer
            return 0
        self.right = self.right / 2
        self.tried = self.tried / 2
        self.rested = 0
        self.pause = min(2 * self.pause, LONGEST_PAUSE)
        return 1

    def note(self, drafted: int, accepted: int) -> None:
        self.right = self.right * ACCEPTANCE_DECAY + accepted
        self.tried = self.tried * ACCEPTANCE_DECAY + min(accepted + 1, drafted)  # none is tried past the first miss


class Speculator:
    """Decides how long each request's draft is, and which source it comes from."""

    def __init__(self, spec: ModelSpec, cache: CacheManager, draft_model: DraftSource | None, most: int) -> None:
        self.source: DraftSource = draft_model or NgramProposer()
        self._long_above = spec.long_above
        self._cache = cache
        self._most = most
        self._discount = STREAMED_DISCOUNT if spec.streams_layers else 1.0
        self.row_cost = ROW_COST[spec.device.type] * self._discount
        # A long match in the text is a better draft than a model's, and is free. A short one is better than none.
        self._sources = (
            [NgramProposer(NgramProposer.LONGEST), draft_model, NgramProposer()] if draft_model else [self.source]
        )
        self._rates: dict[Request, dict[DraftSource, AcceptanceRate]] = {}  # empty for one that gets no more drafts
        self._latest: dict[Request, AcceptanceRate] = {}  # the one that this step's draft goes into

    def draft(self, planned: Mapping[Request, ScheduledSequence], room: int) -> dict[Request, ScheduledSequence]:
        """Rows with drafts, of `room` tokens in all at most, to put in place of a step's decode rows."""
        longest = 1 + self._most if self._cache.snapshots else 1  # a recurrent model reads its last draft again
        decoding = [
            request
            for request, rows in planned.items()
            if request.sequence.answering and rows.wants_logits == 1 and len(rows.tokens) <= longest
        ]
        load = self.row_cost * len(decoding)
        drafted = {}
        row_cost = load / (1 + load - self.row_cost)
        share = room // max(1, len(decoding))
        self._latest = {}
        for request in decoding:
            if request not in self._rates:
                self._rates[request] = {source: AcceptanceRate() for source in self._sources}
        for source in self._sources:
            wanted = {}
            for request in decoding:
                rate = None if request in drafted else self._rates[request].get(source)
                most = min(self._most, share, self._reach(request))
                if rate and (count := rate.length(most, row_cost + source.cost * self._discount)):
                    wanted[request] = count
            for request, draft in source.propose(wanted).items():
                if draft and self._cache.grow(request.sequence, ahead=len(draft)):
                    drafted[request] = request.sequence.decode_rows(draft)
                    self._latest[request] = self._rates[request][source]
        return drafted

    def _reach(self, request: Request) -> int:
        """The longest draft that stays inside the answer's length, the pool and the RoPE regime."""
        sequence = request.sequence
        most = request.remaining - 1
        if self._long_above and not sequence.namespace.long_rope:
            most = min(most, self._long_above - len(sequence.tokens))
        return 0 if sequence.overflow or request.options.logits_processor else most  # which may keep state

    def note(self, request: Request, drafted: int, accepted: int) -> None:
        self._cache.counts.update(drafted_tokens=drafted, accepted_tokens=accepted)
        if rate := self._latest.get(request):
            rate.note(drafted, accepted)

    def give_up(self, request: Request) -> None:
        self._rates[request] = {}

    def forget(self, request: Request) -> None:
        self._rates.pop(request, None)
        self._latest.pop(request, None)
        self.source.forget(request)
