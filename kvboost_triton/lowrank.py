"""The stacked LoRA factors that `kernels.lora` takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]  # [inputs, rank], and [rank, outputs] with the scale in it


class Factors(NamedTuple):
    """Holds every adapter's factors for up to three projections of one input, whose outputs lie side by side.

    An adapter has a slot, and a slot has a range of ranks, which is empty if it leaves these projections alone.
    """

    down: Tensor  # [projections, ranks, inputs]
    up: Tensor  # [ranks, outputs]
    starts: Tensor  # [slots + 1] int32
    widths: tuple[int, ...]  # each projection's outputs
    rank: int  # the largest

    @classmethod
    def stack(
        cls,
        slots: Sequence[Sequence[Pair | None]],
        widths: Sequence[int],
        send: Callable[[Tensor], Tensor] = Tensor.cpu,
    ) -> Factors:
        """Stack the factors, given as `slots[adapter][projection]`. At least one pair must not be None."""
        ranks = [max((len(pair[1]) for pair in pairs if pair), default=0) for pairs in slots]
        starts = [0, *itertools.accumulate(ranks)]
        like = next(pair[0] for pairs in slots for pair in pairs if pair)
        down = like.new_zeros((len(widths), starts[-1], len(like)))
        up = like.new_zeros((starts[-1], sum(widths)))
        for start, pairs in zip(starts, slots, strict=False):
            for pair, downs, ups in zip(pairs, down, up.split(list(widths), 1), strict=True):
                if pair:
                    downs[start : start + len(pair[1])] = pair[0].T
                    ups[start : start + len(pair[1])] = pair[1]
        return cls(send(down), send(up), send(torch.tensor(starts, dtype=torch.int32)), tuple(widths), max(ranks))

    def check(self, out: Tensor, x: Tensor, slots: Tensor) -> None:
        """Refuse what does not belong together, before a kernel reads out of bounds."""
        shapes = (*slots.shape, self.down.shape[2]), (*slots.shape, sum(self.widths))
        fits = (x.shape, out.shape) == shapes and x.dtype == out.dtype == self.up.dtype and slots.dtype == torch.int32
        contiguous = all(part.is_contiguous() for part in (out, x, slots, *self[:3]))
        if not (fits and contiguous and slots.ndim == 1 and len(self.widths) <= 3):
            raise ValueError(
                f"expected contiguous {self.up.dtype} rows of {shapes[0][-1]} inputs and of {shapes[1][-1]} outputs, "
                f"and an int32 slot for each; got {list(x.shape)}, {list(out.shape)} and {list(slots.shape)}"
            )
