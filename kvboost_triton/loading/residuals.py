"""Finds by trial the residual sums that a norm follows, and makes each one launch with that norm."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kvboost_triton.backend.registry import Ops
from kvboost_triton.layers import fused
from kvboost_triton.model.forward import PackedModel

_SUMS = Tensor.add, Tensor.__add__


class _Uses(TorchFunctionMode):
    """Notes which module each tensor came from, how often it is used after that, and what is added up."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[Tensor, nn.Module] = {}  # the outermost that has returned it
        self.counts: Counter[Tensor] = Counter()
        self.sums: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.normed: list[tuple[nn.Module, Tensor]] = []
        self.calls: Counter[nn.Module] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.counts.update(tensors)
        is_sum = function in _SUMS and not kwargs and len(tensors) == 2
        if is_sum and len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1:
            self.sums[result] = args
        return result

    def note(self, module: nn.Module, args: tuple[Any, ...], out: Any) -> None:
        self.calls[module] += 1
        if type(module).forward is fused.norm and args:
            self.normed.append((module, args[0]))
        if isinstance(out := out[0] if type(out) is tuple else out, Tensor):
            # A dropout returns what it was given, so a use before it counts too.
            passed = any(out is arg for arg in args)
            self.sources[out] = module
            self.counts[out] = self.counts[out] - 1 if passed else 0


def fuse(model: PackedModel, ops: Ops) -> int:
    """Fuse each such sum, and return how many there are. The norms must have been fused."""

    def trial() -> None:
        model.trial(lambda layer, q, k, v: torch.zeros_like(q), *np.zeros((2, 2), dtype=np.int32))

    uses = _Uses()
    handles = [module.register_forward_hook(uses.note) for module in model.module.modules()]
    try:
        with uses:
            trial()
    finally:
        for handle in handles:
            handle.remove()
    pairs: dict[Any, Any] = {}
    for norm, total in uses.normed:
        addends = [part for part in uses.sums.pop(total, ()) if part in uses.sources and uses.counts[part] == 1]
        if addends and uses.calls[block := uses.sources[addends[-1]]] == uses.calls[norm] == 1:
            pairs[block] = norm
    for block, norm in pairs.items():
        block.next_norm = (norm,)
        norm.fused_sum = functools.partial(ops.add_rms_norm, **norm.fused.keywords)
        fused.change_forward(block, fused.call_for_addend, "__call__")
        fused.change_forward(norm, fused.norm_after_sum)
    if pairs:
        trial()  # which compiles their kernel
    return len(pairs)
