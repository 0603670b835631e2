"""LoRA with an adapter for each row in plain PyTorch, one adapter at a time."""

from __future__ import annotations

from torch import Tensor

from kvboost_triton.lowrank import Factors


def add_lora(out: Tensor, x: Tensor, slots: Tensor, factors: Factors) -> None:
    """Add to each row of `out` what the adapter in its slot makes of its row of `x`. A negative slot has none."""
    factors.check(out, x, slots)
    starts = factors.starts.tolist()
    widths = list(factors.widths)
    for slot in slots.unique().tolist():
        if 0 <= slot < len(starts) - 1:
            rows = (slots == slot).nonzero()[:, 0]
            ranks = slice(starts[slot], starts[slot + 1])
            for part, down, up in zip(out.split(widths, 1), factors.down, factors.up.split(widths, 1), strict=True):
                part.index_add_(0, rows, x[rows] @ down[ranks].T @ up[ranks])
