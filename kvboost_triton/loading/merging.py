"""Merges the projections that share an input into one matrix product."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from kvboost_triton import device as devices
from kvboost_triton.layers.fused import change_forward
from kvboost_triton.layers.linear import merged_linears, on_cpu, share_of_merged
from kvboost_triton.layers.quantised_linear import PackedLinear
from kvboost_triton.loading.status import Status
from kvboost_triton.quantised import OUTPUT_AXES, Encoding

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_OUTPUT_AXES = {"weight": 0, "bias": 0, **OUTPUT_AXES}
_FORMS_DIFFER = "the projections are not linear layers of one form"


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (module._parameters | module._buffers).items() if tensor is not None}


def _encoding(linear: nn.Module) -> Encoding | None:
    return linear.weights.encoding if isinstance(linear, PackedLinear) else None


def _merge(siblings: list[Any], shared: set[Tensor]) -> str | None:
    """Concatenate sibling projections into one linear layer. Return why not, if that cannot be done.

    Each sibling's tensors become views of the merged ones, so this takes no more memory.
    """
    first = siblings[0]
    tensors = list(map(_tensors, siblings))
    forms = {(type(part), part.in_features, _encoding(part), *_tensors(part)) for part in siblings}
    order, *orders = (parts.pop("order", None) for parts in tensors)
    if len(forms) > 1 or type(first) not in (nn.Linear, PackedLinear) or tensors[0].keys() - _OUTPUT_AXES:
        return _FORMS_DIFFER
    if order is not None and not order.is_meta and not all(torch.equal(order, other) for other in orders):  # type: ignore[arg-type]
        return _FORMS_DIFFER
    if any(tensor in shared for parts in tensors for tensor in parts.values()):
        return "your model shares the weights, so merging would double them; from_pretrained() merges"
    try:
        joined = {name: torch.cat([parts[name] for parts in tensors], _OUTPUT_AXES[name]) for name in tensors[0]}
    except torch.OutOfMemoryError:
        return "there was no memory to merge them in"
    sizes = [sibling.out_features for sibling in siblings]
    merged = nn.Module.__new__(type(first))
    nn.Module.__init__(merged)
    merged.in_features = first.in_features
    merged.out_features = sum(sizes)
    merged._parameters.update(first._parameters)
    merged._buffers.update(first._buffers)
    vars(merged).update({name: getattr(first, name, None) for name in ("ops", "layout", "weight_dtype")})
    for name, tensor in joined.items():
        table: Any = merged._buffers if name in merged._buffers else merged._parameters
        table[name] = tensor
        for parts, view in zip(tensors, tensor.split(sizes, _OUTPUT_AXES[name]), strict=True):
            parts[name].data = view  # in place, so that the model that was loaded lets go of the old memory too
    for index, sibling in enumerate(siblings):
        sibling.merged_into = merged, sizes, index
        change_forward(sibling, share_of_merged)
    return None


def merge(model: nn.Module, device: torch.device, shared: Collection[Tensor], streams: bool) -> Status:
    """Merge the projections that take the same input, such as q, k and v. Tensors in `shared` are left alone."""
    groups = [
        [parent._modules[name] for name in names]
        for parent in model.modules()
        for names in SIBLINGS
        if parent._modules.keys() >= set(names)
    ]
    if not groups:
        return Status("merged projections", "none: the model has no separate q, k and v, or gate and up")
    causes = list[str | None]()
    callers = set(shared)
    for siblings in groups:
        with torch.inference_mode(False), torch.no_grad():
            causes.append("layers are streamed" if streams else _merge(siblings, callers))
        if causes[-1] is None:
            devices.release_cached(device)  # the old weights' blocks are too small for the next merge or the pool
    why = "; ".join(sorted(set(filter(None, causes))))
    expected = streams or why == _FORMS_DIFFER or not devices.has_own_memory(device)
    return Status("merged projections", f"{causes.count(None)} of {len(groups)}", why, expected)


def suit_to_cpu(model: nn.Module) -> None:
    """Give fp32 linear layers the form that is faster on a CPU."""
    for module in [*model.modules(), *merged_linears(model)]:
        if type(module) is nn.Linear and module.weight.is_contiguous():
            change_forward(module, on_cpu)
