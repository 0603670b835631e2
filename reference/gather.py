"""The paged gather in plain PyTorch."""

from __future__ import annotations

from torch import Tensor


def paged_gather(source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
    """Copy every layer's keys and values from `source_slots` to `target_slots`."""
    target.flatten(2, 3)[:, :, target_slots] = source.flatten(2, 3)[:, :, source_slots]
