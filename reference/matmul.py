"""The product with quantised weights in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from kvboost_triton.quantised import SCRATCH_WEIGHTS, Quantised, fp32_sums, middle


def unpack_weights(weights: Quantised) -> Tensor:
    """Dequantise the weights to [outputs, inputs], in the dtype of the activations."""
    weights.check()
    values = weights.values().unflatten(-1, (-1, weights.group))
    scales = weights.scales.mT[..., None]
    zeros = middle(weights.layout) if weights.zeros is None else weights.zeros.mT[..., None]
    if isinstance(zeros, Tensor) and zeros.is_floating_point():
        return values.mul_(scales).sub_(zeros).flatten(-2).to(weights.dtype)
    return values.sub_(zeros).mul_(scales).flatten(-2).to(weights.dtype)


def quantised_matmul(x: Tensor, weights: Quantised, bias: Tensor | None = None) -> Tensor:
    """Return x @ w.T + bias, for x of [rows, inputs]."""
    weights.check(x, bias)
    step = max(1, SCRATCH_WEIGHTS // x.shape[1])
    parts = []
    for start in range(0, len(weights.codes), step):
        part_bias = None if bias is None else bias[start : start + step]
        with fp32_sums(x):
            parts.append(torch.nn.functional.linear(x, unpack_weights(weights.outputs(start, start + step)), part_bias))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
