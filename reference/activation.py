"""The middle of a gated MLP in plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import gelu, silu

KINDS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "gelu_tanh": functools.partial(gelu, approximate="tanh")}


def gated_activation(gate: Tensor, up: Tensor, kind: str = "silu") -> Tensor:
    """Multiply `up` by an activation of `gate`: "silu" or "gelu_tanh"."""
    if kind not in KINDS:
        raise ValueError(f"the activation must be one of {', '.join(KINDS)}, not {kind!r}")
    return KINDS[kind](gate).mul_(up)
