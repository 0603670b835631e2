"""Fewer and faster matrix products: one for the projections that share an input, and a better form for a CPU."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from kvboost_triton.model.fusion import change_forward
from kvboost_triton.model.hook import current_step
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.model.quantised import PackedLinear

SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
FEW_ROWS = 128
_OUTPUT_AXES = {"weight": 0, "bias": 0, "codes": 0, "scales": 1, "zeros": 1}


def _weights_first(module: Any, x: Tensor) -> Tensor:
    """For a few rows, a CPU's BLAS leaves threads idle and repacks the weights. A slice for each thread avoids both."""
    rows, (outputs, inputs) = x.numel() // x.shape[-1], module.weight.shape
    if not 0 < rows <= FEW_ROWS:
        return nn.functional.linear(x, module.weight, module.bias)
    slices = math.gcd(outputs, 1 << (torch.get_num_threads() - 1).bit_length())
    columns = x.reshape(rows, inputs).contiguous().T.expand(slices, -1, -1)
    product = torch.bmm(module.weight.view(slices, -1, inputs), columns).view(outputs, rows).T.contiguous()
    return (product if module.bias is None else product.add_(module.bias)).view(*x.shape[:-1], outputs)


def _share(module: Any, x: Tensor) -> Tensor:
    """The first sibling to see an input multiplies for all. Each takes its own part once."""
    whole, sizes, index = module.merged
    products = current_step().products
    seen, parts = products.get(whole, (None, {}))
    if seen is not x or index not in parts:
        parts = dict(enumerate(whole(x).split(sizes, dim=-1)))
        products[whole] = x, parts
    if len(parts) == 1:
        del products[whole]
    return parts.pop(index)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: own for name, own in (module._parameters | module._buffers).items() if own is not None}


def _merge(siblings: list[Any], shared: set[Tensor]) -> bool:
    """Each sibling's tensors become views of the whole's, so this takes no memory."""
    first, tensors = siblings[0], list(map(_tensors, siblings))
    forms = {(type(own), own.in_features, len(getattr(own, "scales", ())), *_tensors(own)) for own in siblings}
    if len(forms) > 1 or type(first) not in (nn.Linear, PackedLinear) or tensors[0].keys() - _OUTPUT_AXES:
        return False
    if any(tensor in shared for own in tensors for tensor in own.values()):
        return False
    sizes, whole = [own.out_features for own in siblings], nn.Module.__new__(type(first))
    nn.Module.__init__(whole)
    whole.in_features, whole.out_features, whole.bias = first.in_features, sum(sizes), None
    whole.multiply = getattr(first, "multiply", None)
    for name in tensors[0]:
        setattr(whole, name, joined := torch.cat([own[name] for own in tensors], _OUTPUT_AXES[name]))
        for sibling, view in zip(siblings, joined.split(sizes, _OUTPUT_AXES[name]), strict=True):
            setattr(sibling, name, nn.Parameter(view, False) if name in sibling._parameters else view)
    for index, sibling in enumerate(siblings):
        sibling.merged = whole, sizes, index
        change_forward(sibling, _share)
    return True


def install(paged: PagedModel) -> int:
    """Returns how many products were merged. Weights that the caller shares are not, since that would double them."""
    merged, shared = 0, set(paged.shared)
    for parent in paged.module.modules() if paged.plan is None else ():
        for names in SIBLINGS:
            if parent._modules.keys() >= set(names):
                with torch.inference_mode(False), torch.no_grad():
                    merged += _merge([parent._modules[name] for name in names], shared)
    if paged.device.type == "cpu" and paged.dtype == torch.float32:
        wholes = {module.merged[0] for module in paged.module.modules() if hasattr(module, "merged")}
        for module in [*paged.module.modules(), *wholes]:
            if type(module) is nn.Linear and module.weight.is_contiguous():
                change_forward(module, _weights_first)
    return merged
