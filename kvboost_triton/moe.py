"""The description of a layer's experts that the kernel and its twin share."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

ACTIVATIONS = "silu", "gelu_tanh", "gelu", "relu2"


class Activation(NamedTuple):
    """What stands between an expert's two products: f(gate) * up, or f(up) where there is no gate.

    gpt-oss has all three numbers: it computes g * sigmoid(alpha * g) * (u + shift), from g <= limit and |u| <= limit.
    """

    kind: str = "silu"
    gate: str | None = "first"  # the gate's outputs are the "first" half, or the "even" ones
    alpha: float = 1.0  # of "silu" only
    limit: float | None = None
    shift: float = 0.0


class Experts(NamedTuple):
    """Stacked weights. Either of a weight's last two axes may be the contiguous one."""

    up: Tensor  # [experts, inner, hidden], or [experts, 2 * inner, hidden] with a gate
    down: Tensor  # [experts, hidden, inner]
    up_bias: Tensor | None = None  # [experts, up's outputs]
    down_bias: Tensor | None = None  # [experts, hidden]
    activation: Activation = Activation()

    def check(self, x: Tensor, chosen: Tensor, shares: Tensor | None, live: Tensor | None) -> None:
        """Refuse what does not belong together, before a kernel reads out of bounds."""
        kind, gate, *_ = self.activation
        if kind not in ACTIVATIONS or gate not in ("first", "even", None):
            raise ValueError(f"{self.activation} needs a kind out of {ACTIVATIONS}, and a gate first, even or None")
        count, hidden, inner = self.down.shape
        outputs = 2 * inner if gate else inner
        shapes = (count, outputs, hidden), self.down.shape, (count, outputs), (count, hidden)
        for part, shape in zip(self[:4], shapes, strict=True):
            if part is not None and (part.shape != shape or part.dtype != x.dtype or 1 not in part.stride()[1:]):
                raise ValueError(
                    f"expected expert weights of {x.dtype} {list(shape)}, with a contiguous axis; "
                    f"got {part.dtype} {list(part.shape)}"
                )
        fits = (
            chosen.ndim == 2 and x.shape == (len(chosen), hidden) and (shares is None or shares.shape == chosen.shape)
        )
        if not fits or chosen.dtype != torch.int64 or (live is not None and live.shape != x.shape[:1]):
            raise ValueError(
                f"expected x as [rows, {hidden}], int64 choices and their shares as [rows, k], and live as [rows]; "
                f"got {list(x.shape)}, and {chosen.dtype} {list(chosen.shape)}"
            )
