"""Fewer and faster matrix products: one for the projections that share an input, and a better form for a CPU."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from kvboost_triton import device as devices
from kvboost_triton.layers.attention import current_step
from kvboost_triton.loading.awq_formats import PackedLinear
from kvboost_triton.loading.fusion import change_forward
from kvboost_triton.loading.status import Status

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


def _merge(siblings: list[Any], shared: set[Tensor]) -> str | None:
    """Make each sibling's tensors views of one whole, which takes no more memory. Returns why not, if it cannot."""
    first, tensors = siblings[0], list(map(_tensors, siblings))
    forms = {(type(own), own.in_features, len(getattr(own, "scales", ())), *_tensors(own)) for own in siblings}
    if len(forms) > 1 or type(first) not in (nn.Linear, PackedLinear) or tensors[0].keys() - _OUTPUT_AXES:
        return "the projections are not linear layers of one form"
    if any(tensor in shared for own in tensors for tensor in own.values()):
        return "your model shares the weights, so merging would double them; from_pretrained() merges"
    try:
        joined = {name: torch.cat([own[name] for own in tensors], _OUTPUT_AXES[name]) for name in tensors[0]}
    except torch.OutOfMemoryError:
        return "there was no memory to merge them in"
    sizes, whole = [own.out_features for own in siblings], nn.Module.__new__(type(first))
    nn.Module.__init__(whole)
    whole.in_features, whole.out_features, whole.bias = first.in_features, sum(sizes), None
    whole.multiply = getattr(first, "multiply", None)
    for name, tensor in joined.items():
        setattr(whole, name, tensor)
        for parts, view in zip(tensors, tensor.split(sizes, _OUTPUT_AXES[name]), strict=True):
            parts[name].data = view  # in place, so that the model that was loaded lets go of the old memory too
    for index, sibling in enumerate(siblings):
        sibling.merged = whole, sizes, index
        change_forward(sibling, _share)
    return None


def merge(model: nn.Module, device: torch.device, shared: Collection[Tensor], streams: bool) -> Status:
    """Merge the projections that take the same input."""
    families = [
        [parent._modules[name] for name in names]
        for parent in model.modules()
        for names in SIBLINGS
        if parent._modules.keys() >= set(names)
    ]
    if not families:
        return Status("merged projections", "none: the model has no separate q, k and v, or gate and up")
    causes, callers = list[str | None](), set(shared)
    for siblings in families:
        with torch.inference_mode(False), torch.no_grad():
            causes.append("layers are streamed" if streams else _merge(siblings, callers))
        if causes[-1] is None:
            devices.release_cached(device)  # the parts' blocks, which are too small for the next whole or the pool
    why = "; ".join(sorted(set(filter(None, causes))))
    expected = streams or not devices.has_own_memory(device)
    return Status("merged projections", f"{causes.count(None)} of {len(families)}", why, expected)


def suit_to_cpu(model: nn.Module) -> None:
    """Give fp32 linear layers the form that is faster on a CPU."""
    wholes = {module.merged[0] for module in model.modules() if hasattr(module, "merged")}  # type: ignore[index]
    for module in [*model.modules(), *wholes]:
        if type(module) is nn.Linear and module.weight.is_contiguous():
            change_forward(module, _weights_first)
