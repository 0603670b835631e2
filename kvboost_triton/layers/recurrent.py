"""Routes recurrent layers to the engine's kernels: gated delta nets, Mamba-2 and short convolutions.

With no cache, each of transformers' mixers ends in a few functions of its module. A copy of its forward calls ours in
their place, so its projections, gates and norms stay its own. States are handed out in the order of those calls.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from kvboost_triton.layers.context import current_pass
from kvboost_triton.layers.fused import change_forward, with_globals
from kvboost_triton.recurrence import Mamba2, StateShape, conv_shape, scan_shape


def _recur(shape: StateShape, values: Tensor, name: str, *arguments: Any, **options: Any) -> Tensor:
    """Run an operation on the next state. In a dry run there is none, and each token keeps its values."""
    forward_pass = current_pass()
    forward_pass.state_shapes.append(shape)
    if forward_pass.recur is None:
        return values.clone()
    return forward_pass.recur(len(forward_pass.state_shapes) - 1, name, *arguments, **options)


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **others: Any
) -> Tensor:
    if activation not in (None, "silu", "swish") or others.get("dilation", 1) != 1 or len(x) != 1:
        raise NotImplementedError("its convolution has a dilation or an activation that the kernel lacks")
    rows = x[0].T
    silu = activation is not None
    return _recur(conv_shape(rows, weight, bias, silu), rows, "causal_conv", rows, weight, bias, silu=silu).T[None]


def _delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **others: Any) -> tuple[Tensor, None]:
    if not others.get("use_qk_l2norm_in_kernel") or g.ndim != 3:
        raise NotImplementedError("its delta rule is not the gated one with normalised keys")
    q = q[0]
    k = k[0]
    v = v[0]
    g = g[0]
    beta = beta[0]
    return _recur(scan_shape(q, k, v, [g, beta]), v, "gated_delta", q, k, v, g, beta)[None], None


def _mamba2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **others: Any) -> Tensor:
    if not others.get("dt_softplus") or others.get("z") is not None or others.get("D") is None:
        raise NotImplementedError("its scan is not Mamba-2's usual one")
    dt_min, dt_max = others.get("dt_limit") or (0.0, math.inf)
    layer = Mamba2(A, others["D"], others["dt_bias"], (dt_min, dt_max))
    x = x[0]
    dt = dt[0]
    B = B[0]
    C = C[0]
    return _recur(scan_shape(C, B, x, [dt], layer), x, "mamba2_scan", x, dt, B, C, layer)[None]


_REPLACEMENTS = {"causal_conv1d_fn": _conv, "torch_chunk_gated_delta_rule": _delta, "mamba2_chunk_scan": _mamba2}
_WRAPPERS = {"causal_conv1d_forward", "mamba2_scan_forward"}  # call those, in later releases of transformers


@functools.cache
def _rerouted(function: Any) -> Callable[..., Any] | None:
    """Return a copy of a function that calls our operations, or None if it calls none that we replace."""
    if isinstance(function, nn.Module):  # as the `kernels` package makes of a function
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    plain = inspect.unwrap(function)
    names = set(plain.__code__.co_names).intersection(plain.__globals__) if inspect.isfunction(plain) else set()
    changes: dict[str, Any] = {name: _REPLACEMENTS[name] for name in names & _REPLACEMENTS.keys()}
    changes |= {name: found for name in names & _WRAPPERS if (found := _rerouted(plain.__globals__[name]))}
    return with_globals(plain, changes) if changes else None


def install(decoder: nn.Module) -> None:
    for module in decoder.modules():
        if forward := _rerouted(type(module).forward):
            change_forward(module, forward)


def state_floats(layer: nn.Module) -> int:
    """Return how many floats a layer's states have, from its attributes alone."""
    total = 0
    modules = list[Any](layer.modules())
    for module in modules:
        if isinstance(module, nn.Conv1d):
            total += module.in_channels * (module.kernel_size[0] - 1)
        elif hasattr(module, "num_v_heads"):
            total += module.num_v_heads * module.head_k_dim * module.head_v_dim
        elif hasattr(module, "ssm_state_size"):
            total += module.intermediate_size * module.ssm_state_size
    return total
