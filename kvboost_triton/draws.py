"""The sampling rules that `kernels.sampling` takes, one for each row of logits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvboost_triton.batch import Ints

REACH = 40.0  # a token this far below the best, after temperature, is never drawn: no noise makes up for it
MIXERS = 0x85EBCA6B, 0xC2B2AE35  # the multipliers of MurmurHash3's finaliser, which makes the noise


class LogitEdits(NamedTuple):
    """Lists the distinct tokens whose logits get a bias or a penalty."""

    tokens: Ints
    counts: Ints  # how often each has been generated; 0 if it is only in the prompt, and -1 if it is in neither
    biases: np.ndarray  # float32, and may be -inf


class Rule(NamedTuple):
    """Says how to sample from one row, in transformers' order: biases, penalties, temperature, top-k, top-p, min-p."""

    key: int = 0  # 64 bits, on which alone the noise depends
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: tuple[float, float, float] = 1.0, 0.0, 0.0  # repetition, frequency and presence
    edits: LogitEdits | None = None
    allowed: Ints | None = None  # bit t % 32 of word t // 32 is set where token t may be drawn


class Draws(NamedTuple):
    """Holds a step's rules, packed into tensors on the device."""

    numbers: Tensor  # [rows, 6] int32: the key's halves, top-k, the range of its edits, and its mask or -1
    reals: Tensor  # [rows, 6] fp32: 1 / temperature or 0, top-p, -log(min-p), and the penalties
    edits: Tensor  # [edits, 3] int32: token, count, and the bits of the bias
    masks: Tensor  # [masks, words] int32
    rules: Sequence[Rule]
    vocabulary: int

    @classmethod
    def build(
        cls, rules: Sequence[Rule], vocabulary: int, upload: Callable[[Ints], Tensor] = torch.from_numpy
    ) -> Draws:
        """Pack one rule for each row, in a single upload."""
        words = -(-vocabulary // 32)
        edits = [rule.edits for rule in rules if rule.edits]
        masks = [rule.allowed for rule in rules if rule.allowed is not None]
        if any(len(mask) != words for mask in masks):
            raise ValueError(f"a mask over {vocabulary} tokens has {words} words")
        ends = [0, *itertools.accumulate(len(rule.edits.tokens) if rule.edits else 0 for rule in rules)]
        sizes = [6 * len(rules), 6 * len(rules), 3 * ends[-1], words * len(masks)]
        flat = np.empty(sum(sizes), np.int32)
        mask_numbers = itertools.count()
        numbers, reals, edited, allowed = np.split(flat, np.cumsum(sizes[:-1]))
        for row, rule in enumerate(rules):
            top_k = rule.top_k if rule.top_k < vocabulary else 0
            mask = -1 if rule.allowed is None else next(mask_numbers)
            halves = _signed(rule.key), _signed(rule.key >> 32)
            numbers[6 * row : 6 * row + 6] = *halves, top_k, ends[row], ends[row + 1], mask
            sharpness = 1 / _bounded(rule.temperature) if rule.temperature else 0
            cut = -math.log(rule.min_p) if rule.min_p else REACH
            repetition, *others = rule.penalties
            reals[6 * row : 6 * row + 6].view(np.float32)[:] = sharpness, rule.top_p, cut, _bounded(repetition), *others
        for column, parts in enumerate(zip(*edits, strict=True)):
            np.concatenate(parts, out=edited[column::3].view(np.float32 if column == 2 else np.int32))
        if masks:
            np.concatenate(masks, out=allowed)
        sent = upload(flat).split(sizes)
        tables = sent[0].view(-1, 6), sent[1].view(-1, 6).view(torch.float32), sent[2].view(-1, 3)
        return cls(*tables, sent[3].view(-1, words), rules, vocabulary)

    def check(self, logits: Tensor) -> None:
        if logits.shape != (len(self.rules), self.vocabulary) or logits.stride(1) != 1:
            raise ValueError(
                f"expected {len(self.rules)} contiguous rows of {self.vocabulary}, not {list(logits.shape)}"
            )


def _signed(bits: int) -> int:
    return (bits + (1 << 31)) % (1 << 32) - (1 << 31)


def _bounded(factor: float) -> float:
    return min(max(factor, 1e-20), 1e20)
