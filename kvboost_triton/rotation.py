"""The RoPE rotations that `kernels.gather` and `kernels.kivi` take, and the head norms that `kernels.rope` takes.

A rotation makes cached keys what they would be had RoPE seen them at another position.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Angles are counted in whole units, this many to a full circle. In fp32 a shift of 100,000 would be 0.004 radians out.
_CIRCLE = 1 << 38


class Rotation(NamedTuple):
    """Holds each token's angles. Channel `c < half` of a key is paired with `c + half`, and the rest do not rotate."""

    cos_sin: Tensor  # [tokens, kinds, 2, half] fp32: cosines, then sines
    kinds: Tensor  # [layers] int32, which set of frequencies each layer has
    interleaved: bool = False  # channel `2 * c` is paired with its neighbour `2 * c + 1` instead

    def of_layer(self, layer: int) -> Tensor:
        """Return one layer's cosines and sines, [tokens, 2, half]."""
        return self.cos_sin.index_select(1, self.kinds[layer : layer + 1])[:, 0]

    def check(self, tokens: int, layers: int, head_size: int) -> None:
        fits = len(self.cos_sin) == tokens and len(self.kinds) == layers and 2 * self.cos_sin.shape[3] <= head_size
        if not (fits and self.cos_sin.is_contiguous() and self.cos_sin.dtype == torch.float32):
            raise ValueError(
                f"a rotation of {list(self.cos_sin.shape)} for {len(self.kinds)} layers does not fit "
                f"{tokens} tokens, {layers} layers and heads of {head_size}"
            )


class Frequencies:
    """Holds each layer's RoPE frequencies, in radians per position. A layer without RoPE has zeros."""

    def __init__(
        self,
        layers: Sequence[NDArray[Any]],
        upload: Callable[[NDArray[Any]], Tensor] = torch.from_numpy,
        interleaved: bool = False,
    ) -> None:
        self._interleaved = interleaved
        distinct, kinds = np.unique(np.array(layers, dtype=np.float64), axis=0, return_inverse=True)
        self._units = upload(np.rint(distinct / math.tau * _CIRCLE).astype(np.int64))
        self._kinds = upload(kinds.astype(np.int32).ravel())

    def rotation(self, shifts: Tensor) -> Rotation:
        """Return the rotation for tokens that move by these numbers of positions."""
        units = ((shifts.long()[:, None, None] * self._units + _CIRCLE // 2) & (_CIRCLE - 1)) - _CIRCLE // 2
        angles = units.float() * (math.tau / _CIRCLE)
        return Rotation(torch.stack([angles.cos(), angles.sin()], dim=2), self._kinds, self._interleaved)


class HeadNorms(NamedTuple):
    """Holds the RMSNorms that some models apply to each head of their queries and keys, just before RoPE."""

    q_weight: Tensor  # [head_size]
    k_weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weights
