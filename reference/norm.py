"""RMSNorm in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Normalise the last dimension. Gemma keeps its weights less one, and so takes an `offset` of 1."""
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = weight.to(precise.dtype) + offset if offset else weight
    return (precise * precise.square().mean(-1, keepdim=True).add_(eps).rsqrt_()).mul_(scale).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return x + residual, and that sum normalised."""
    total = x + residual
    return total, rms_norm(total, weight, eps, offset)
