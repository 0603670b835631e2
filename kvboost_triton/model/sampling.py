"""Turns each request's options and history into a rule for the sampling kernel, and reads its choices back."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost_triton.backend.registry import Ops
from kvboost_triton.batch import Ints, Tokens
from kvboost_triton.device import upload
from kvboost_triton.draws import Draws, LogitEdits, Rule
from kvboost_triton.options import RequestOptions
from kvboost_triton.results import TokenLogprob
from kvboost_triton.text.grammar import Constraint, bits
from kvboost_triton.text.thinking_budget import ThinkingBudget

SCORED_AT_ONCE = 32  # the most rows of logits that are held in fp32


class Sampler:
    """Holds one request's seed, its constraint and the tokens that it has seen. It keeps nothing on the device."""

    def __init__(
        self, options: RequestOptions, prompt: Tokens, ends: Collection[int] = (), constraint: Constraint | None = None
    ) -> None:
        self.options = options
        self.constraint = constraint
        self._ends = ends
        self._generated = 0
        self.failure: Exception | None = None  # of its logits processors or its grammar. It ends no other request
        self.thinking: ThinkingBudget | None = None
        self.reports_logits = False  # of every token, and not only of the first
        self.has_ended = False
        self._text = prompt[:] if options.logits_processor else None
        penalties = options.repetition_penalty, options.frequency_penalty, options.presence_penalty
        filters = (options.temperature, options.top_k, options.top_p, options.min_p) if options.samples else ()
        self._rule = Rule(0, *filters, penalties=penalties)  # type: ignore[misc]
        self._has_penalties = penalties != (1, 0, 0)
        # Without a seed it takes one from PyTorch's generator, so that torch.manual_seed() has its usual effect.
        needs_seed = options.samples and options.seed is None
        self._seed = int(torch.randint(1 << 62, (), device="cpu")) if needs_seed else options.seed or 0
        seen = np.unique(prompt if options.repetition_penalty != 1 else [])
        biases = dict(options.logit_bias or {})
        biases |= dict.fromkeys(options.suppress_tokens, -np.inf)
        self._has_biases = bool(biases)
        tokens = np.union1d(seen, list(biases)).astype(np.int32)
        self._edits = LogitEdits(
            tokens, np.where(np.isin(tokens, seen), 0, -1).astype(np.int32), np.zeros(len(tokens), "f")
        )
        self._edits.biases[tokens.searchsorted(list(biases))] = list(biases.values())

    @property
    def has_side_effects(self) -> bool:
        """Whether a draw that is never recorded matters: processors may keep state, and a grammar has a time budget."""
        return bool(self.options.logits_processor or self.constraint)

    def rule(self, drafted: Sequence[int], vocabulary: int) -> Rule:
        """Return the rule for the token after `drafted`. Its noise depends only on the seed and the token's place."""
        rule = self._rule
        place = self._generated + len(drafted)
        if self._has_penalties or self._has_biases:
            rule = rule._replace(edits=functools.reduce(_counted, drafted if self._has_penalties else (), self._edits))
        if rule.temperature:
            digest = hashlib.blake2b(b"%d %d" % (self._seed, place), digest_size=8).digest()
            rule = rule._replace(key=int.from_bytes(digest))
        if self.thinking and (forced := self.thinking.forced_token(drafted)) is not None:
            return rule._replace(allowed=bits([forced], vocabulary))
        allowed = self._mask(drafted, vocabulary) if self.constraint and not self.has_ended else None
        if place == 0 and self.options.begin_suppress_tokens:
            allowed = _without(allowed, self.options.begin_suppress_tokens, vocabulary)
        if place < self.options.min_new_tokens:
            allowed = _without(allowed, self._ends, vocabulary)
        return rule if allowed is None else rule._replace(allowed=allowed)

    def _mask(self, drafted: Sequence[int], vocabulary: int) -> Ints | None:
        assert self.constraint
        try:
            mask = self.constraint.mask(drafted)
            words = -(-vocabulary // 32)
        except ValueError as error:
            self.failure = error
            return bits((), vocabulary)
        return mask if mask is None or len(mask) == words else np.pad(mask, (0, words))[:words]

    def processed(self, logits: Tensor) -> Tensor:
        """Return one row of logits after the request's own logits processors."""
        scores = logits[None].to(torch.float32, copy=True)
        try:
            tokens = upload(np.array([self._text], np.int64), logits.device)
            for processor in () if self.has_ended else self.options.logits_processor:
                scores = processor(tokens, scores)
            return scores.to(logits.device).view(logits.shape)
        except BaseException as error:  # it may even call sys.exit
            self.failure = as_failure(error)
            return torch.full_like(logits, torch.nan)

    def record(self, token: int) -> None:
        """Take note of a token that has been generated."""
        self._generated += 1
        if self._has_penalties:
            self._edits = _counted(self._edits, token)
        if self._text is not None:
            self._text.append(token)
        if self.constraint:
            self.constraint.advance(token)
        if self.thinking:
            self.thinking.advance(token)


def as_failure(error: BaseException) -> Exception:
    """Return what a request fails with when its caller's code has raised this."""
    if isinstance(error, Exception):
        return error
    failure = RuntimeError(f"a logits_processor or a hook has raised {error!r}")
    failure.__cause__ = error
    return failure


def _without(allowed: Ints | None, tokens: Collection[int], vocabulary: int) -> Ints:
    """Take tokens out of a mask, unless its grammar allows no others."""
    others = ~bits(tokens, vocabulary)
    if allowed is None:
        return others
    return allowed & others if (allowed & others).any() else allowed


def _counted(edits: LogitEdits, token: int) -> LogitEdits:
    """Return the edits with a token counted once more. The tokens stay sorted."""
    at = int(edits.tokens.searchsorted(token))
    if at == len(edits.tokens) or edits.tokens[at] != token:
        return LogitEdits(*(np.insert(column, at, value) for column, value in zip(edits, (token, 1, 0), strict=True)))
    counts = edits.counts.copy()
    counts[at] = max(counts[at], 0) + 1
    return edits._replace(counts=counts)


class SampleRequest(NamedTuple):
    """Asks for a token from one row of logits."""

    sampler: Sampler
    drafted: Sequence[int] = ()  # the tokens that are taken to come before it
    first: bool = False  # of an answer

    @property
    def reports_logits(self) -> bool:
        return self.first or self.sampler.reports_logits


class SampledToken(NamedTuple):
    token: int  # -1 where the logits are not finite
    logprob: TokenLogprob | None
    logits: NDArray[np.float32] | None


def _rows(wanted: Iterable[bool], device: torch.device) -> tuple[list[int], Tensor | slice]:
    """Return the rows that are wanted, as a list and as an index for a tensor on the device."""
    flags = list(wanted)
    rows = [row for row, flag in enumerate(flags) if flag]
    return rows, slice(len(rows)) if len(rows) in (0, len(flags)) else upload(np.array(rows, dtype=np.int64), device)


def sample(ops: Ops, logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    """Choose a token for each row of [draws, vocabulary] logits, which are left as they are."""
    if not draws:
        return logits.new_empty(0, dtype=torch.int32)
    if processed := [row for row, draw in enumerate(draws) if draw.sampler.options.logits_processor]:
        logits = logits.to(torch.float32, copy=True)
        for row in processed:
            logits[row] = draws[row].sampler.processed(logits[row])
    rules = [draw.sampler.rule(draw.drafted, logits.shape[1]) for draw in draws]
    send = functools.partial(upload, device=logits.device)
    return ops.sample(logits, Draws.build(rules, logits.shape[1], send))


def report(tokens: Tensor, logits: Tensor, draws: Sequence[SampleRequest]) -> list[Tensor]:
    """Return the tensors that `read_choices` needs on the host."""
    _, firsts = _rows((draw.reports_logits for draw in draws), logits.device)
    wanted = [tokens, logits[firsts]]
    depths = [draw.sampler.options.logprobs for draw in draws]
    scored, index = _rows((depth is not None for depth in depths), logits.device)
    return wanted + (score(logits[index], tokens[index], max(depth or 0 for depth in depths)) if scored else [])


def score(logits: Tensor, tokens: Tensor, depth: int) -> list[Tensor]:
    """Return each row's log-probability of its token, its `depth` likeliest tokens, and their log-probabilities."""
    parts = []
    for rows, wanted in zip(logits.split(SCORED_AT_ONCE), tokens.split(SCORED_AT_ONCE), strict=True):
        logprobs = rows.float().log_softmax(-1)
        best = logprobs.topk(min(depth, logits.shape[1]))
        parts.append((logprobs.gather(1, wanted[:, None].long().clamp(min=0))[:, 0], best.indices, best.values))
    return [torch.cat(column) if len(column) > 1 else column[0] for column in zip(*parts, strict=True)]


def read_score(
    token: int, depth: int, chosen: float, ids: NDArray[np.float32], values: NDArray[np.float32]
) -> TokenLogprob:
    return TokenLogprob(
        token, float(chosen), dict(zip(ids[:depth].astype(int).tolist(), values.tolist(), strict=False))
    )


def read_choices(arrays: Sequence[NDArray[np.float32]], draws: Sequence[SampleRequest]) -> list[SampledToken]:
    """Return each sampled token, from the host's copy of what `report` has returned."""
    tokens = arrays[0]
    first_logits = iter(arrays[1])
    scores = zip(*arrays[2:], strict=True)
    choices = []
    for draw, token in zip(draws, tokens.astype(int).tolist(), strict=True):
        depth = draw.sampler.options.logprobs
        logprob = None if depth is None else read_score(token, depth, *next(scores))
        choices.append(SampledToken(token, logprob, next(first_logits).copy() if draw.reports_logits else None))
    return choices
