"""How far to turn keys, so that they stand as if RoPE had seen another position."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Angles are counted in whole units, this many to a turn. In fp32 a shift of 100,000 would be 0.004 radians out.
_TURN = 1 << 38


class Rotation(NamedTuple):
    """Channel `c` of a key turns with channel `c + half`, for `c < half`. Channels from `2 * half` on stay."""

    cos_sin: Tensor  # [tokens, kinds, 2, half] fp32: cosines, then sines
    kinds: Tensor  # [layers] int32, which kind of turn each layer takes
    interleaved: bool = False  # channel `2 * c` is paired with its neighbour `2 * c + 1` instead

    def of_layer(self, layer: int) -> Tensor:
        """[tokens, 2, half]"""
        return self.cos_sin.index_select(1, self.kinds[layer : layer + 1])[:, 0]

    def check(self, tokens: int, layers: int, head_size: int) -> None:
        fits = len(self.cos_sin) == tokens and len(self.kinds) == layers and 2 * self.cos_sin.shape[3] <= head_size
        if not (fits and self.cos_sin.is_contiguous() and self.cos_sin.dtype == torch.float32):
            raise ValueError(
                f"a rotation of {list(self.cos_sin.shape)} for {len(self.kinds)} layers does not fit "
                f"{tokens} tokens, {layers} layers and heads of {head_size}"
            )


class Frequencies:
    """Each layer's RoPE frequencies, in radians a position. A layer without RoPE has zeros."""

    def __init__(
        self,
        layers: Sequence[NDArray[Any]],
        upload: Callable[[NDArray[Any]], Tensor] = torch.from_numpy,
        interleaved: bool = False,
    ) -> None:
        self._interleaved = interleaved
        distinct, kinds = np.unique(np.array(layers, dtype=np.float64), axis=0, return_inverse=True)
        self._units = upload(np.rint(distinct / math.tau * _TURN).astype(np.int64))
        self._kinds = upload(kinds.astype(np.int32).ravel())

    def rotation(self, shifts: Tensor) -> Rotation:
        """The rotation for tokens that move by these numbers of positions."""
        units = ((shifts.long()[:, None, None] * self._units + _TURN // 2) & (_TURN - 1)) - _TURN // 2
        angles = units.float() * (math.tau / _TURN)
        return Rotation(torch.stack([angles.cos(), angles.sin()], dim=2), self._kinds, self._interleaved)


class HeadNorms(NamedTuple):
    """The RMSNorms that some models apply to each head of their queries and keys, just before RoPE."""

    q_weight: Tensor  # [head_size]
    k_weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weights
