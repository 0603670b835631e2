"""The W4A16 product in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from kvboost_triton.w4 import INTERLEAVED, SCRATCH_WEIGHTS, Weights, fp32_sums, unpack


def awq_dequantise(weights: Weights) -> Tensor:
    """Unpack 4-bit weights to [outputs, inputs], in the dtype of the scales."""
    weights.check()
    codes = unpack(weights.codes, INTERLEAVED).unflatten(1, (-1, weights.group)).to(weights.scales.dtype)
    return codes.sub_(weights.zeros.T[..., None]).mul_(weights.scales.T[..., None]).flatten(1)


def awq_matmul(x: Tensor, weights: Weights, bias: Tensor | None = None) -> Tensor:
    """x @ w.T + bias, for x of [rows, inputs]."""
    weights.check(x, bias)
    step, parts = max(1, SCRATCH_WEIGHTS // weights.inputs), []
    for start in range(0, len(weights.codes), step):
        part_bias = None if bias is None else bias[start : start + step]
        with fp32_sums(x):
            parts.append(torch.nn.functional.linear(x, awq_dequantise(weights.outputs(start, start + step)), part_bias))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
