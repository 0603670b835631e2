"""Chooses each request's next token, in transformers' order: penalties, temperature, top-k, top-p, min-p."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvboost_triton.cache.chunk import Tokens
from kvboost_triton.device import upload
from kvboost_triton.options import RequestOptions
from kvboost_triton.results import TokenLogprob


class Sampler:
    """One request's random state and the tokens that it has seen. What is on the device is made at first use."""

    def __init__(self, options: RequestOptions, prompt: Tokens) -> None:
        self.options, self._prompt = options, prompt
        # Without a seed it takes one from PyTorch's generator, so that torch.manual_seed() has its usual effect.
        needs_seed = options.samples and options.seed is None
        self._seed = int(torch.randint(1 << 62, (), device="cpu")) if needs_seed else options.seed or 0
        self._generator: torch.Generator | None = None
        self._in_prompt: Tensor | None = None
        self._counts: Tensor | None = None

    def penalise(self, scores: Tensor) -> None:
        options = self.options
        if options.repetition_penalty == 1 and not options.presence_penalty and not options.frequency_penalty:
            return
        if self._counts is None or self._in_prompt is None:
            self._in_prompt = upload(np.bincount(self._prompt, minlength=len(scores))[: len(scores)] > 0, scores.device)
            self._counts = torch.zeros_like(scores)
        generated = self._counts > 0
        weakened = torch.where(scores < 0, scores * options.repetition_penalty, scores / options.repetition_penalty)
        torch.where(generated | self._in_prompt, weakened, scores, out=scores)
        scores -= self._counts * options.frequency_penalty + generated * options.presence_penalty
        scores.nan_to_num_()

    def fill(self, noise: Tensor) -> None:
        """Each request draws from its own generator, so its tokens do not depend on its neighbours."""
        if self._generator is None:
            self._generator = torch.Generator(noise.device).manual_seed(self._seed)
        noise.uniform_(generator=self._generator)

    def record(self, token: int) -> None:
        if self._counts is not None:
            self._counts[token] += 1


def sample(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """A token for each row of [requests, vocabulary] logits, which are left as they are."""
    scores = logits.to(torch.float32, copy=True)
    for row, sampler in enumerate(samplers):
        sampler.penalise(scores[row])
    tokens = scores.argmax(-1)
    if rows := [row for row, sampler in enumerate(samplers) if sampler.options.samples]:
        index = upload(np.array(rows, dtype=np.int64), scores.device)
        scores = filtered(scores[index], [samplers[row].options for row in rows])
        noise = torch.empty_like(scores)
        for own, row in zip(noise, rows, strict=True):
            samplers[row].fill(own)
        # The largest score after adding Gumbel noise is a draw from the scores' softmax.
        tokens[index] = (scores - noise.clamp_(1e-20, 1 - 1e-7).log_().neg_().log_()).argmax(-1)
    return tokens


def filtered(scores: Tensor, options: Sequence[RequestOptions]) -> Tensor:
    """Each row at its temperature, with -inf for what its top-k, top-p and min-p rule out."""
    vocabulary = scores.shape[1]
    depths = [min(own.top_k or vocabulary, vocabulary) for own in options]
    settings = [
        (min(max(own.temperature, 1e-20), 1e20), depth, own.top_p, math.log(own.min_p) if own.min_p else -math.inf)
        for own, depth in zip(options, depths, strict=True)
    ]
    temperature, top_k, top_p, floor = upload(np.array(settings, dtype=np.float32), scores.device).T[..., None]
    scores = (scores - scores.amax(-1, keepdim=True)) / temperature
    ranks = [depth for own, depth in zip(options, depths, strict=True) if depth < vocabulary or own.top_p < 1]
    if ranks:
        ranked = scores.topk(max(ranks)).values
        kth = ranked.gather(1, top_k.long().clamp(max=max(ranks)) - 1)
        scores = scores.masked_fill((scores < kth) & (top_k < vocabulary), -torch.inf)
        mass = (ranked - scores.logsumexp(-1, keepdim=True)).exp()
        needed = (mass.cumsum(-1) - mass < top_p).sum(-1, keepdim=True).clamp(min=1)
        floor = torch.where(top_p < 1, floor.maximum(ranked.gather(1, needed - 1)), floor)
    return scores.masked_fill(scores < floor, -torch.inf)


def token_logprob(logits: Tensor, token: int, alternatives: int) -> TokenLogprob:
    logprobs = logits.float().log_softmax(-1)
    best = logprobs.topk(min(alternatives, len(logprobs)))
    top = dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return TokenLogprob(token, top[token] if token in top else float(logprobs[token]), top)
