"""How many moved tokens are repaired for a given drift. The choosing kernel and its twin share this."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

PHRASE, PASSAGE = 9, 129  # the widths over which attention is smoothed, and against which it is compared


class Budget(NamedTuple):
    """A token counts as stale from 0 at a drift of `fresh` to 1 at `stale`.

    Of so many stale tokens, `share` and `extra` more are repaired, but never more than the share `most`.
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
