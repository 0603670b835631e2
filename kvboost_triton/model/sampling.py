"""Chooses each request's next token, in transformers' order: penalties, temperature, top-k, top-p, min-p."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost_triton.batch import Tokens
from kvboost_triton.device import upload
from kvboost_triton.options import RequestOptions
from kvboost_triton.results import TokenLogprob


class Sampler:
    """One request's random state and the tokens that it has seen. What is on the device is made at first use."""

    def __init__(self, options: RequestOptions, prompt: Tokens) -> None:
        self.options, self._prompt = options, prompt
        self.samples = options.samples
        self.penalties = options.repetition_penalty, options.frequency_penalty, options.presence_penalty
        # Without a seed it takes one from PyTorch's generator, so that torch.manual_seed() has its usual effect.
        needs_seed = options.samples and options.seed is None
        self._seed = int(torch.randint(1 << 62, (), device="cpu")) if needs_seed else options.seed or 0
        self._generator: torch.Generator | None = None
        self._noise: deque[Tensor] = deque()
        self._seen: Tensor | None = None

    def seen(self, like: Tensor) -> Tensor:
        """How often each token has been generated, plus a half for those in the prompt."""
        if self._seen is None:
            in_prompt = np.bincount(self._prompt, minlength=len(like))[: len(like)] > 0
            self._seen = upload(in_prompt, like.device) * 0.5
        return self._seen

    def noise(self, ahead: int, like: Tensor) -> Tensor:
        """The noise for the token so far past the next. It is the same whatever the batch and the drafts were."""
        if self._generator is None:
            self._generator = torch.Generator(like.device).manual_seed(self._seed)
        while len(self._noise) <= ahead:
            self._noise.append(torch.empty_like(like).uniform_(generator=self._generator))
        return self._noise[ahead]

    def record(self, token: int) -> None:
        if self._seen is not None:
            self._seen[token : token + 1].add_(1)
        if self._noise:
            self._noise.popleft()

    def release(self) -> None:
        """Free the device memory, since a caller may keep a finished request for long."""
        self._seen = None
        self._noise.clear()


class Draw(NamedTuple):
    """A token to choose from one row of logits."""

    sampler: Sampler
    drafted: Sequence[int] = ()  # the tokens that are taken to come before it
    first: bool = False  # of an answer, whose logits are reported


class Choice(NamedTuple):
    token: int  # -1 where the logits are not finite
    logprob: TokenLogprob | None
    logits: NDArray[np.float32] | None


def _penalised(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    seen = torch.stack([draw.sampler.seen(scores[0]) for draw in draws]).float()
    if drafted := [(row, token) for row, draw in enumerate(draws) for token in draw.drafted]:
        seen.index_put_(tuple(upload(np.array(drafted), scores.device).T), seen.new_ones(()), accumulate=True)
    settings = np.array([draw.sampler.penalties for draw in draws], dtype=np.float32)
    repetition, frequency, presence = upload(settings, scores.device).T[..., None]
    scores = torch.where(seen > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
    return (scores - (seen.floor() * frequency + (seen >= 1) * presence)).nan_to_num_()


def _rows(wanted: Iterable[bool], device: torch.device) -> tuple[list[int], Tensor | slice]:
    flags = list(wanted)
    rows = [row for row, flag in enumerate(flags) if flag]
    return rows, slice(len(rows)) if len(rows) in (0, len(flags)) else upload(np.array(rows, dtype=np.int64), device)


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Choose a token for each row of [draws, vocabulary] logits, which are left as they are."""
    scores = logits
    rows, index = _rows((draw.sampler.penalties != (1, 0, 0) for draw in draws), logits.device)
    if rows:
        scores = logits.to(torch.float32, copy=True)
        scores[index] = _penalised(scores[index], [draws[row] for row in rows])
    tokens = scores.argmax(-1)
    rows, index = _rows((draw.sampler.samples for draw in draws), logits.device)
    if rows:
        scores = filtered(scores[index].float(), [draws[row].sampler.options for row in rows])
        noise = torch.stack([draws[row].sampler.noise(len(draws[row].drafted), scores[0]) for row in rows])
        # The largest score after adding Gumbel noise is a draw from the scores' softmax.
        tokens[index] = (scores - noise.clamp_(1e-20, 1 - 1e-7).log_().neg_().log_()).argmax(-1)
    return tokens


def choose(logits: Tensor, draws: Sequence[Draw]) -> list[Tensor]:
    """Sample on the device. Returns the tensors that `read_choices` needs on the host."""
    tokens = sample(logits, draws)
    _, firsts = _rows((draw.first for draw in draws), logits.device)
    wanted = [tokens.where(logits.amax(-1).abs() < math.inf, -1), logits[firsts]]
    depths = [draw.sampler.options.logprobs for draw in draws]
    scored, index = _rows((depth is not None for depth in depths), logits.device)
    if scored:
        logprobs = logits[index].float().log_softmax(-1)
        best = logprobs.topk(min(max(depth or 0 for depth in depths), logits.shape[1]))
        wanted += [logprobs.gather(1, tokens[index, None])[:, 0], best.indices, best.values]
    return wanted


def read_choices(arrays: Sequence[NDArray[np.float32]], draws: Sequence[Draw]) -> list[Choice]:
    """Each draw's choice, from the host's copy of what `choose` has returned."""
    tokens, first_logits, scores, choices = arrays[0], iter(arrays[1]), zip(*arrays[2:], strict=True), []
    for draw, token in zip(draws, tokens.astype(int).tolist(), strict=True):
        logprob = None
        if (depth := draw.sampler.options.logprobs) is not None:
            chosen, ids, values = next(scores)
            top = dict(zip(ids[:depth].astype(int).tolist(), values.tolist(), strict=False))
            logprob = TokenLogprob(token, float(chosen), top)
        choices.append(Choice(token, logprob, next(first_logits).copy() if draw.first else None))
    return choices


def filtered(scores: Tensor, options: Sequence[RequestOptions]) -> Tensor:
    """Divide each row by its temperature, and put -inf for what its top-k, top-p and min-p rule out."""
    vocabulary = scores.shape[1]
    depths = [min(option.top_k or vocabulary, vocabulary) for option in options]
    settings = [
        (
            min(max(option.temperature, 1e-20), 1e20),
            depth,
            option.top_p,
            math.log(option.min_p) if option.min_p else -math.inf,
        )
        for option, depth in zip(options, depths, strict=True)
    ]
    temperature, top_k, top_p, floor = upload(np.array(settings, dtype=np.float32), scores.device).T[..., None]
    scores = (scores - scores.amax(-1, keepdim=True)) / temperature
    ranks = [depth for option, depth in zip(options, depths, strict=True) if depth < vocabulary or option.top_p < 1]
    if ranks:
        ranked = scores.topk(max(ranks)).values
        kth = ranked.gather(1, top_k.long().clamp(max=max(ranks)) - 1)
        scores = scores.masked_fill((scores < kth) & (top_k < vocabulary), -torch.inf)
        mass = (ranked - scores.logsumexp(-1, keepdim=True)).exp()
        needed = (mass.cumsum(-1) - mass < top_p).sum(-1, keepdim=True).clamp(min=1)
        floor = torch.where(top_p < 1, floor.maximum(ranked.gather(1, needed - 1)), floor)
    return scores.masked_fill(scores < floor, -torch.inf)
