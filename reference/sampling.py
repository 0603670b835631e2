"""Sampling in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from kvboost_triton.draws import MIXERS, REACH, Draws


def edited(logits: Tensor, draws: Draws) -> Tensor:
    """Return the logits in fp32, with biases, penalties and masks applied."""
    scores = logits.to(torch.float32, copy=True)
    start = 0
    most = torch.finfo(torch.float32).max
    masks = iter(draws.masks)
    for row, rule, (repetition, frequency, presence) in zip(scores, draws.rules, draws.reals[:, 3:], strict=True):
        if rule.edits:
            stop = start + len(rule.edits.tokens)
            tokens, counts, biases = draws.edits[start:stop].T
            start = stop
            biased = row[tokens] + biases.view(torch.float32)
            values = torch.where(counts < 0, biased, torch.where(biased < 0, biased * repetition, biased / repetition))
            values = (values - counts.clamp(min=0) * frequency - (counts > 0) * presence).clamp(-most, most)
            row[tokens] = values.where(biased > -torch.inf, -torch.inf)
        if rule.allowed is not None:
            bits = next(masks)[:, None] >> torch.arange(32, device=row.device) & 1
            row.masked_fill_(bits.flatten()[: len(row)] == 0, -torch.inf)
    return scores


def filtered(scores: Tensor, draws: Draws) -> Tensor:
    """Return each token's log-probability up to a constant, and -inf where top-k, top-p or min-p rule it out."""
    sharpness, top_p, cut = draws.reals.T[:3, :, None]
    top_k = draws.numbers[:, 2:3].long()
    gaps = scores.amax(-1, keepdim=True) - scores
    kept = gaps * sharpness <= cut.clamp(max=REACH)
    if depths := [rule.top_k or draws.vocabulary for rule in draws.rules if rule.top_k or rule.top_p < 1]:
        ranked = gaps.topk(min(max(depths), draws.vocabulary), largest=False).values
        kth = ranked.gather(1, (top_k - 1).clamp(min=0)).where(top_k > 0, torch.inf)
        total = (-gaps * sharpness).exp().where(gaps <= kth, 0).sum(-1, keepdim=True)
        mass = (-ranked * sharpness).exp().cumsum(-1)
        last = (mass < top_p * total).sum(-1, keepdim=True).clamp(max=ranked.shape[1] - 1)
        kept &= (gaps <= kth) & ((gaps <= ranked.gather(1, last)) | (top_p >= 1))
    return (-gaps * sharpness).where(kept, -torch.inf)


def _mixed(bits: Tensor) -> Tensor:
    for shift, factor in zip((16, 13, 16), (*MIXERS, 1), strict=True):
        bits = (bits ^ (bits >> shift) & (1 << 32 - shift) - 1) * (factor - (factor >> 31 << 32))  # wrapping, in int32
    return bits


def noise(draws: Draws) -> Tensor:
    """Return Gumbel noise for each row and token, from a hash of the row's key and the token."""
    tokens = torch.arange(draws.vocabulary, dtype=torch.int32, device=draws.numbers.device)
    bits = _mixed(_mixed(tokens + draws.numbers[:, :1]) ^ draws.numbers[:, 1:2])
    uniform = (((bits & 0x7FFFFFFF) + 0.5) / 2**31).clamp(max=1 - 2**-24)
    return -(-(-uniform).log1p()).log()


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """Draw a token from each row, as int32; -1 where a row has NaN or +inf, or no token that may be drawn."""
    draws.check(logits)
    scores = edited(logits, draws) if draws.edits.numel() or draws.masks.numel() else logits.float()
    top, tokens = scores.max(-1)
    if any(rule.temperature for rule in draws.rules):  # the largest after adding Gumbel noise follows the softmax
        tokens = (filtered(scores, draws) + noise(draws)).argmax(-1).where(draws.reals[:, 0] > 0, tokens)
    return tokens.where((logits.amax(-1) < torch.inf) & (top > -torch.inf), -1).int()
