"""Speculative decoding: a decoding sequence's last token is followed by a draft of the tokens that may come next.

The step gives logits for each, and a token is sampled from each in the usual way. The draft counts for as long as it
agrees with those tokens, so it changes how many tokens a step yields and never which.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.model.sampling import Sampler
from kvboost_triton.model.step import ScheduledSequence
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.reuse.sequence import SequenceState
from kvboost_triton.speculative.ngram import MAX_NGRAM, NgramProposer
from kvboost_triton.speculative.proposer import DraftRequest, Proposer

# What one more token adds to a step's time, as a share of a step of one token.
TOKEN_COST = {"cpu": 0.1, "mps": 0.1, "cuda": 0.005}
STREAMED_DISCOUNT = 0.05  # on that and on a proposer's cost, where a step takes as long as copying its layers does
MIN_GAIN = 0.1  # that a draft has to promise, as a share of its cost, since the costs are estimates
PRIOR_ACCEPTANCE = 0.85  # the share of drafted tokens that is expected to be right, at first
PRIOR_TOKENS = 2.0  # that expectation weighs as much as so many drafted tokens
ACCEPTANCE_DECAY = 0.85  # the weight that is left to a sequence's earlier drafts after each new one
FIRST_PAUSE = 4  # in steps without a draft, before one token is tried again
LONGEST_PAUSE = 128


class Candidate(NamedTuple):
    """A sequence in the next step, which gets a draft if it is decoding."""

    sequence: SequenceState
    sampler: Sampler
    scheduled: ScheduledSequence
    remaining: int  # the most tokens that its answer may still get


@dataclass
class AcceptanceRate:
    """Tracks how a proposer's recent drafts for one sequence have fared."""

    accepted: float = PRIOR_TOKENS * PRIOR_ACCEPTANCE
    tried: float = PRIOR_TOKENS
    paused_steps: int = 0
    pause: float = FIRST_PAUSE

    def next_length(self, max_length: int, token_cost: float) -> int:
        """Return the length of draft that should yield the most tokens for its time. Call it once a step."""
        rate = self.accepted / self.tried
        best_length = 0
        best_speed = 1.0
        expected_tokens = 1.0
        for length in range(1, max_length + 1):
            expected_tokens += rate**length
            speed = expected_tokens / (1 + length * token_cost * (1 + MIN_GAIN))
            if speed > best_speed:
                best_length = length
                best_speed = speed
        # A try that can never pay would make a draft model read the prompt for nothing.
        can_never_pay = token_cost * (1 + MIN_GAIN) >= PRIOR_ACCEPTANCE
        if best_length or not max_length or can_never_pay:
            return best_length
        self.paused_steps += 1
        if self.paused_steps <= self.pause / (1 - token_cost):  # the more a try costs, the rarer it is
            return 0
        self.accepted /= 2
        self.tried /= 2
        self.paused_steps = 0
        self.pause = min(2 * self.pause, LONGEST_PAUSE)
        return 1

    def record(self, drafted: int, accepted: int) -> None:
        self.accepted = self.accepted * ACCEPTANCE_DECAY + accepted
        self.tried = self.tried * ACCEPTANCE_DECAY + min(accepted + 1, drafted)  # none is tried past the first miss


class Speculator:
    """Decides how long each sequence's draft is, and which proposer it comes from."""

    def __init__(self, spec: ModelSpec, cache: CacheManager, draft_model: Proposer | None, max_length: int) -> None:
        self.proposer = draft_model or NgramProposer()  # the main proposer, and the only one that may keep state
        self._proposers = [self.proposer]  # in the order in which they are asked
        if draft_model:
            # A long match in the text is a better draft than a model's, and is free. A short one is better than none.
            self._proposers = [NgramProposer(MAX_NGRAM), draft_model, NgramProposer()]
        self._discount = STREAMED_DISCOUNT if spec.streams_layers else 1.0
        self.token_cost = TOKEN_COST[spec.device.type] * self._discount
        self._long_rope_above = spec.long_above
        self._cache = cache
        self._max_length = max_length
        self._rates: dict[SequenceState, dict[Proposer, AcceptanceRate]] = {}  # empty for one that gets no more drafts
        self._step_rates: dict[SequenceState, AcceptanceRate] = {}  # those of the proposers of this step's drafts

    def draft(self, candidates: Iterable[Candidate], max_tokens: int) -> dict[SequenceState, ScheduledSequence]:
        """Return inputs with drafts, to replace those of decoding sequences. They add `max_tokens` at most."""
        decoding = [candidate for candidate in candidates if self._is_decoding(candidate)]
        batch_cost = self.token_cost * len(decoding)
        token_cost = batch_cost / (1 + batch_cost - self.token_cost)  # of one more for each, as a share of this step
        max_length = min(self._max_length, max_tokens // max(1, len(decoding)))
        for candidate in decoding:
            if candidate.sequence not in self._rates:
                self._rates[candidate.sequence] = {proposer: AcceptanceRate() for proposer in self._proposers}

        self._step_rates = {}
        drafted: dict[SequenceState, ScheduledSequence] = {}
        for proposer in self._proposers:
            cost = token_cost + proposer.cost * self._discount
            wanted = {}
            for candidate in decoding:
                rate = self._rates[candidate.sequence].get(proposer)
                if rate is None or candidate.sequence in drafted:
                    continue
                if length := rate.next_length(min(max_length, self._length_limit(candidate)), cost):
                    wanted[candidate.sequence] = DraftRequest(candidate.sampler, length)
            for sequence, draft in proposer.propose(wanted).items():
                if draft and self._cache.grow(sequence, ahead=len(draft)):
                    drafted[sequence] = sequence.schedule_decode(draft)
                    self._step_rates[sequence] = self._rates[sequence][proposer]
        return drafted

    def record(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        """Record how many tokens of this step's draft were accepted."""
        if rate := self._step_rates.get(sequence):
            rate.record(drafted, accepted)

    def stop_drafting(self, sequence: SequenceState) -> None:
        self._rates[sequence] = {}

    def forget(self, sequence: SequenceState) -> None:
        self._rates.pop(sequence, None)
        self._step_rates.pop(sequence, None)
        self.proposer.forget(sequence)

    def _is_decoding(self, candidate: Candidate) -> bool:
        sequence = candidate.sequence
        scheduled = candidate.scheduled
        max_tokens = 1 if sequence.hybrid.can_rewind else 1 + self._max_length  # it computes its last draft again
        return sequence.answering and scheduled.wants_logits == 1 and len(scheduled.tokens) <= max_tokens

    def _length_limit(self, candidate: Candidate) -> int:
        """Return the longest draft that stays inside the answer's length, the pool and the RoPE regime."""
        sequence = candidate.sequence
        if sequence.overflow or candidate.sampler.options.logits_processor:  # a processor may keep state
            return 0
        limit = candidate.remaining - 1
        if self._long_rope_above and not sequence.namespace.long_rope:
            limit = min(limit, self._long_rope_above - len(sequence.tokens))
        return limit
