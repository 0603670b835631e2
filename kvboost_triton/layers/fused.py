"""Provides forward functions that launch one kernel in place of a module's many.

A module keeps its tensors under their names and only changes its class. So streaming finds them as before, and the
model's identity on disk does not depend on what was fused.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from kvboost_triton.layers.context import current_pass

ROPE_FUNCTION = "apply_rotary_pos_emb"

Forward = Callable[..., Any]


def change_forward(module: nn.Module, forward: Forward, method: str = "forward") -> None:
    """Give a module a new forward through its class. A bound method would be a cycle that holds on to the weights."""
    kind: Any = type(module)
    module.__class__ = _subclass(kind, forward, method)


@functools.cache
def _subclass(kind: type, forward: Forward, method: str) -> type:
    return type(kind.__name__, (kind,), {method: forward})


def norm(module: Any, x: Tensor) -> Tensor:
    return module.fused(x, module._parameters["weight"])


def norm_after_sum(module: Any, x: Tensor) -> Tensor:
    """Return the norm of a residual sum. An `Addend` has usually computed it already."""
    forward_pass = current_pass()
    normed = forward_pass.normed
    forward_pass.normed = None
    if normed:
        fused_norm, total, output = normed
        if fused_norm is module and total is x:
            return output
    return norm(module, x)


def norm_before_rope(module: Any, x: Tensor) -> Tensor:
    """Return a head's norm, or its input if the KV write will apply the norm along with RoPE."""
    return x if current_pass().attend_pre_rope else norm(module, x)


class Addend:
    """Stands in for a block's output. Adding it to the residual also computes the next norm, in one launch."""

    __slots__ = "_norm", "_x"

    def __init__(self, x: Tensor, norm: Any) -> None:
        self._x = x
        self._norm = norm

    def __add__(self, residual: Tensor) -> Tensor:
        module = self._norm
        total, normed = module.fused_sum(self._x, residual, module._parameters["weight"])
        current_pass().normed = module, total, normed
        return total

    __radd__ = __add__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Tensor, Addend], kwargs: Any = None) -> Tensor:
        return args[1] + args[0]  # without this, a tensor's `+` would first raise and catch a TypeError


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def call_directly(module: nn.Module) -> None:
    """Make a module's call its forward, which saves host time. It then ignores hooks, and so must have none."""
    if not _has_hooks(module):
        change_forward(module, type(module).forward, "__call__")


def call_linear(module: Any, x: Tensor) -> Tensor:
    """Replace an nn.Linear's `__call__`, with fewer lookups."""
    if module._forward_hooks or module._forward_pre_hooks:
        return module._call_impl(x)
    return nn.functional.linear(x, module._parameters["weight"], module._parameters.get("bias"))


def call_for_addend(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a block, and wrap its output in an `Addend`. This replaces `__call__`, so hooks still see a tensor."""
    out = (module._call_impl if _has_hooks(module) else module.forward)(*args, **kwargs)
    if type(out) is tuple:
        return Addend(out[0], module.next_norm[0]), *out[1:]
    return Addend(out, module.next_norm[0])


def weightless_norm(module: Any, x: Tensor) -> Tensor:
    size = x.shape[-1]
    ones = vars(module).setdefault("ones", {})  # by size. The self-test makes them
    if size not in ones:
        ones[size] = x.new_ones(size)
    return module.fused(x, ones[size])


def norm_then_gate(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    """Apply a gated delta net's norm."""
    normalise, activate = module.fused
    return activate(gate, normalise(x, module._parameters["weight"]))


def gate_then_norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    """Apply Mamba-2's norm, which may take its channels in groups."""
    normalise, activate = module.fused
    weight = module._parameters["weight"]
    gated = activate(gate, x)
    size = getattr(module, "group_size", None) or len(weight)
    if size == len(weight):
        return normalise(gated, weight)
    return normalise(gated.unflatten(-1, (-1, size)), weight.new_ones(size)).flatten(-2).mul_(weight)


def _mlp(*names: str) -> Forward:
    """Return the forward of a gated MLP whose projections have these names: gate and up, or one for both, then down."""
    *input_names, down_name = names

    def mlp(module: Any, x: Tensor) -> Tensor:
        linears = module._modules
        parts = [linears[name](x) for name in input_names]
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
        return linears[down_name](module.fused(gate, up))

    return mlp


_MLP_NAMES = "gate_proj up_proj down_proj", "gate_up_proj down_proj", "w1 w3 w2", "input_linear output_linear"
MLPS = {_mlp(*names.split()): set(names.split()) for names in _MLP_NAMES}


@functools.cache
def deferring_rope(forward: Forward) -> Forward | None:
    """Return a copy of an attention module's forward that can leave RoPE to the KV write, or None if it has no RoPE."""
    plain = inspect.unwrap(forward)
    if not isinstance(plain, types.FunctionType) or ROPE_FUNCTION not in plain.__code__.co_names:
        return None
    if not (original := plain.__globals__.get(ROPE_FUNCTION)):
        return None

    def defer(q: Tensor, k: Tensor, *angles: Any, **others: Any) -> Any:
        forward_pass = current_pass()
        if forward_pass.attend_pre_rope is None or len(angles) != 2 or others:
            return original(q, k, *angles, **others)
        forward_pass.angles = angles
        return q, k

    return with_globals(plain, {ROPE_FUNCTION: defer})


def with_globals(function: Any, changes: dict[str, Any]) -> Forward:
    """Return a copy of a function in which some global names mean something else."""
    names = {**function.__globals__, **changes}
    copied = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied
