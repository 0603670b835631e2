"""Forwards that launch one kernel in place of a module's many.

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

from kvboost_triton.layers.attention import current_pass

ROPE_FUNCTION = "apply_rotary_pos_emb"

Forward = Callable[..., Any]


def change_forward(module: nn.Module, forward: Forward) -> None:
    """Give a module a new forward through its class. A bound method would be a cycle that holds on to the weights."""
    kind: Any = type(module)
    module.__class__ = _subclass(kind, forward)


@functools.cache
def _subclass(kind: type, forward: Forward) -> type:
    return type(kind.__name__, (kind,), {"forward": forward})


def norm(module: Any, x: Tensor) -> Tensor:
    return module.fused(x, module.weight)


def weightless_norm(module: Any, x: Tensor) -> Tensor:
    if (size := x.shape[-1]) not in (ones := vars(module).setdefault("ones", {})):  # by size. The trial makes them
        ones[size] = x.new_ones(size)
    return module.fused(x, ones[size])


def mlp(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(module.fused(module.gate_proj(x), module.up_proj(x)))


def joint_mlp(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(module.fused(*module.gate_up_proj(x).chunk(2, dim=-1)))


@functools.cache
def deferring_rope(forward: Forward) -> Forward | None:
    """Copy an attention module's forward, so that its RoPE hands the angles to the forward pass if that wants them."""
    plain = inspect.unwrap(forward)
    if not isinstance(plain, types.FunctionType) or ROPE_FUNCTION not in plain.__code__.co_names:
        return None
    if not (original := plain.__globals__.get(ROPE_FUNCTION)):
        return None

    def defer(q: Tensor, k: Tensor, *angles: Any, **others: Any) -> Any:
        forward_pass = current_pass()
        if forward_pass.attend_unturned is None or len(angles) != 2 or others:
            return original(q, k, *angles, **others)
        forward_pass.angles.extend(angles)
        return q, k

    names = {**plain.__globals__, ROPE_FUNCTION: defer}
    copied = types.FunctionType(plain.__code__, names, plain.__name__, plain.__defaults__, plain.__closure__)
    copied.__kwdefaults__ = plain.__kwdefaults__
    return copied
