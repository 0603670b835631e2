"""The quantised product for `w4.Weights`, which are its "int4" layout."""

from __future__ import annotations

from torch import Tensor

from kvboost_triton.quantised import Quantised
from kvboost_triton.reference.matmul import quantised_matmul, unpack_weights
from kvboost_triton.w4 import Weights


def awq_dequantise(weights: Weights) -> Tensor:
    """Unpack 4-bit weights to [outputs, inputs], in the dtype of the scales."""
    weights.check()
    return unpack_weights(Quantised("int4", *weights))


def awq_matmul(x: Tensor, weights: Weights, bias: Tensor | None = None) -> Tensor:
    """x @ w.T + bias, for x of [rows, inputs]."""
    weights.check(x, bias)
    return quantised_matmul(x, Quantised("int4", *weights), bias)
