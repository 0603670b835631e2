"""Turns each request's options and history into a rule for the sampling kernel, and reads its choices back."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost_triton.batch import Tokens
from kvboost_triton.device import upload
from kvboost_triton.draws import Draws, Edits, Rule
from kvboost_triton.ops import Ops
from kvboost_triton.options import RequestOptions
from kvboost_triton.results import TokenLogprob


class Sampler:
    """One request's seed and the tokens that it has seen. It holds nothing on the device."""

    def __init__(self, options: RequestOptions, prompt: Tokens) -> None:
        self.options, self._generated = options, 0
        penalties = options.repetition_penalty, options.frequency_penalty, options.presence_penalty
        filters = (options.temperature, options.top_k, options.top_p, options.min_p) if options.samples else ()
        self._rule, self._counts = Rule(0, *filters, penalties=penalties), penalties != (1, 0, 0)  # type: ignore[misc]
        # Without a seed it takes one from PyTorch's generator, so that torch.manual_seed() has its usual effect.
        needs_seed = options.samples and options.seed is None
        self._seed = int(torch.randint(1 << 62, (), device="cpu")) if needs_seed else options.seed or 0
        seen = np.unique(prompt if options.repetition_penalty != 1 else []).astype(np.int32)
        self._edits = Edits(seen, np.zeros_like(seen), np.zeros(len(seen), np.float32))

    def rule(self, drafted: Sequence[int] = ()) -> Rule:
        """How to draw the token after these. Its noise depends on the seed and its place in the answer alone."""
        rule = self._rule
        if self._counts:
            rule = rule._replace(edits=functools.reduce(_counted, drafted, self._edits))
        if rule.temperature:
            digest = hashlib.blake2b(b"%d %d" % (self._seed, self._generated + len(drafted)), digest_size=8).digest()
            rule = rule._replace(key=int.from_bytes(digest))
        return rule

    def record(self, token: int) -> None:
        self._generated += 1
        if self._counts:
            self._edits = _counted(self._edits, token)


def _counted(edits: Edits, token: int) -> Edits:
    """The same with a token generated once more. The tokens stay in order."""
    at = int(edits.tokens.searchsorted(token))
    if at == len(edits.tokens) or edits.tokens[at] != token:
        return Edits(*(np.insert(column, at, value) for column, value in zip(edits, (token, 1, 0), strict=True)))
    counts = edits.counts.copy()
    counts[at] = max(counts[at], 0) + 1
    return edits._replace(counts=counts)


class Draw(NamedTuple):
    """A token to choose from one row of logits."""

    sampler: Sampler
    drafted: Sequence[int] = ()  # the tokens that are taken to come before it
    first: bool = False  # of an answer, whose logits are reported


class Choice(NamedTuple):
    token: int  # -1 where the logits are not finite
    logprob: TokenLogprob | None
    logits: NDArray[np.float32] | None


def _rows(wanted: Iterable[bool], device: torch.device) -> tuple[list[int], Tensor | slice]:
    flags = list(wanted)
    rows = [row for row, flag in enumerate(flags) if flag]
    return rows, slice(len(rows)) if len(rows) in (0, len(flags)) else upload(np.array(rows, dtype=np.int64), device)


def sample(ops: Ops, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Choose a token for each row of [draws, vocabulary] logits, which are left as they are."""
    if not draws:
        return logits.new_empty(0, dtype=torch.int32)
    rules, send = [draw.sampler.rule(draw.drafted) for draw in draws], functools.partial(upload, device=logits.device)
    return ops.sample(logits, Draws.build(rules, logits.shape[1], send))


def report(tokens: Tensor, logits: Tensor, draws: Sequence[Draw]) -> list[Tensor]:
    """The tensors that `read_choices` needs on the host."""
    _, firsts = _rows((draw.first for draw in draws), logits.device)
    wanted = [tokens, logits[firsts]]
    depths = [draw.sampler.options.logprobs for draw in draws]
    scored, index = _rows((depth is not None for depth in depths), logits.device)
    if scored:
        logprobs = logits[index].float().log_softmax(-1)
        best = logprobs.topk(min(max(depth or 0 for depth in depths), logits.shape[1]))
        wanted += [logprobs.gather(1, tokens[index, None].long().clamp(min=0))[:, 0], best.indices, best.values]
    return wanted


def read_choices(arrays: Sequence[NDArray[np.float32]], draws: Sequence[Draw]) -> list[Choice]:
    """Each draw's choice, from the host's copy of what `report` has returned."""
    tokens, first_logits, scores, choices = arrays[0], iter(arrays[1]), zip(*arrays[2:], strict=True), []
    for draw, token in zip(draws, tokens.astype(int).tolist(), strict=True):
        logprob = None
        if (depth := draw.sampler.options.logprobs) is not None:
            chosen, ids, values = next(scores)
            top = dict(zip(ids[:depth].astype(int).tolist(), values.tolist(), strict=False))
            logprob = TokenLogprob(token, float(chosen), top)
        choices.append(Choice(token, logprob, next(first_logits).copy() if draw.first else None))
    return choices
