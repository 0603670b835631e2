"""The middle of a gated MLP in plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import gelu, silu

KINDS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu_tanh": functools.partial(gelu, approximate="tanh")}


def gated_activation(gate: Tensor, up: Tensor, kind: str = "silu") -> Tensor:
    """Multiply `up` by an activation of `gate`: "silu" or "gelu_tanh"."""
    return KINDS[kind](gate).mul_(up)
