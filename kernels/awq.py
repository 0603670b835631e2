"""The quantised product for `w4.Weights`, which are its "int4" layout."""

from __future__ import annotations

from torch import Tensor

from kvboost_triton.kernels import matmul
from kvboost_triton.kernels.launch import needs_gpu
from kvboost_triton.quantised import Quantised
from kvboost_triton.w4 import Weights


@needs_gpu
def awq_dequantise(weights: Weights) -> Tensor:
    """Unpack 4-bit weights to [outputs, inputs], in the dtype of the scales."""
    weights.check()
    return matmul.unpack_weights(Quantised("int4", *weights))


@needs_gpu
def awq_matmul(x: Tensor, weights: Weights, bias: Tensor | None = None) -> Tensor:
    """x @ w.T + bias, for x of [rows, inputs]."""
    weights.check(x, bias)
    return matmul.quantised_matmul(x, Quantised("int4", *weights), bias)
