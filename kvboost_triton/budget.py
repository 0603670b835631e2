"""The budget that `kernels.choice` takes: how many reused tokens are recomputed for a given drift."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

PHRASE = 9  # the tokens over which attention is smoothed
PASSAGE = 129  # the tokens around one, against whose attention its own is compared


class Budget(NamedTuple):
    """Sets how many tokens are repaired.

    A token's staleness rises from 0 at a drift of `fresh` to 1 at a drift of `stale`. If the staleness of all tokens
    adds up to n, then min(share * n + extra, most * n) tokens are repaired.
    """

    fresh: float
    stale: float
    share: float
    extra: float
    most: float

    def check(self, mass: Tensor, drift: Tensor, sampled: Tensor, spans: Tensor) -> None:
        if not 0 <= self.fresh < self.stale or not 0 <= self.most <= 1 or min(self.share, self.extra) < 0:
            raise ValueError(f"{self} needs 0 <= fresh < stale, most within 0 to 1, and nothing negative")
        parts = mass, drift, sampled, spans
        fits = sampled.ndim == spans.ndim == 1 and (mass.shape[1:], drift.shape[1:]) == (spans.shape, sampled.shape)
        if not (fits and all(part.numel() and part.is_contiguous() for part in parts)):
            raise ValueError(
                "expected contiguous mass [heads, tokens], drift [layers, rows], sampled [rows] and spans [tokens]; "
                f"got {[list(part.shape) for part in parts]}"
            )
