"""Traces a dry run to find each residual sum that a norm follows, and fuses the two into one launch."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kvboost_triton.backend.registry import Ops
from kvboost_triton.layers import fused
from kvboost_triton.loading.inspection import dry_run_on_zeros
from kvboost_triton.model.forward import PackedModel

_SUMS = Tensor.add, Tensor.__add__


class _Tracer(TorchFunctionMode):
    """Records which module each tensor came from, how often it is used after that, and which tensors are added."""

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
        """Record a module's call. This is a forward hook."""
        self.calls[module] += 1
        if type(module).forward is fused.norm and args:
            self.normed.append((module, args[0]))
        if type(out) is tuple:
            out = out[0]
        if isinstance(out, Tensor):
            # A dropout returns what it was given, so a use before it counts too.
            passed = any(out is arg for arg in args)
            self.sources[out] = module
            self.counts[out] = self.counts[out] - 1 if passed else 0


def fuse(model: PackedModel, ops: Ops) -> int:
    """Fuse each such sum, and return how many there are. The norms must have been fused."""
    tracer = _Tracer()
    handles = [module.register_forward_hook(tracer.note) for module in model.module.modules()]
    try:
        with tracer:
            dry_run_on_zeros(model, num_tokens=2)
    finally:
        for handle in handles:
            handle.remove()
    norm_after: dict[Any, Any] = {}
    for norm, total in tracer.normed:
        addends = [part for part in tracer.sums.pop(total, ()) if part in tracer.sources and tracer.counts[part] == 1]
        if not addends:
            continue
        block = tracer.sources[addends[-1]]
        if tracer.calls[block] == tracer.calls[norm] == 1:
            norm_after[block] = norm
    for block, norm in norm_after.items():
        block.next_norm = (norm,)  # in a tuple, so that it does not become a submodule
        norm.fused_sum = functools.partial(ops.add_rms_norm, **norm.fused.keywords)
        fused.change_forward(block, fused.call_for_addend, "__call__")
        fused.change_forward(norm, fused.norm_after_sum)
    if norm_after:
        dry_run_on_zeros(model, num_tokens=2)  # compiles their kernel
    return len(norm_after)
