"""Provides forward functions for linear layers that are merged with their siblings, or that run on a CPU."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from kvboost_triton.device import describe
from kvboost_triton.layers.context import current_pass

FEW_ROWS = 3  # up to which a product is bound by reading the weights
SOME_ROWS = 64  # up to which oneDNN repacks the input, and not the weights
SMALL_WEIGHTS = 1 << 17  # for which compiling a oneDNN kernel would never pay
_IS_INTEL_CPU = "Intel" in describe(torch.device("cpu"))  # only there does MKL spread a few rows over its threads


def on_cpu(module: Any, x: Tensor) -> Tensor:
    """Compute an fp32 product in the fastest way for its number of rows. BLAS would repack the weights each time."""
    weight = module._parameters["weight"]
    bias = module._parameters["bias"]
    outputs, inputs = weight.shape
    rows = x.numel() // x.shape[-1]
    if rows <= (FEW_ROWS if _IS_INTEL_CPU else 0) or outputs * inputs < SMALL_WEIGHTS:
        return nn.functional.linear(x, weight, bias)
    flat = x.reshape(rows, inputs).contiguous()
    if rows <= FEW_ROWS:  # a slice of the weights for each thread
        slices = math.gcd(outputs, 1 << (torch.get_num_threads() - 1).bit_length())
        product = torch.bmm(weight.view(slices, -1, inputs), flat.T.expand(slices, -1, -1)).view(outputs, rows).T
    elif not torch.backends.mkldnn.is_available():
        product = flat @ weight.T
    else:  # it repacks its second operand, so that is the smaller one
        product = _onednn(weight, flat).T if rows <= SOME_ROWS else _onednn(flat, weight)
    product = product.contiguous().view(*x.shape[:-1], outputs)
    return product if bias is None else product.add_(bias)


def _onednn(first: Tensor, second: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(first, second, None, "none", [], "")


def merged_linears(model: nn.Module) -> set[Any]:
    """Return the linear layers into which a model's projections were merged. They are not among its modules."""
    return {vars(module)["merged_into"][0] for module in model.modules() if hasattr(module, "merged_into")}


def share_of_merged(module: Any, x: Tensor) -> Tensor:
    """Return this layer's part of a merged product. The first sibling to see an input multiplies for all."""
    merged, sizes, index = module.merged_into
    products = current_pass().products
    last_input, parts = products.get(merged, (None, {}))
    if last_input is not x or index not in parts:
        parts = dict(enumerate(merged(x).split_with_sizes(sizes, -1)))
        products[merged] = x, parts
    if len(parts) == 1:
        del products[merged]
    return parts.pop(index)
