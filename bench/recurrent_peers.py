"""Other ways to compute a recurrent layer: transformers' PyTorch forms, and flash-linear-attention's kernels."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.models.nemotron_h import modeling_nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5

from kvboost_triton.recurrence import ConvShape, StateShape

Peers = dict[str, Callable[[], Any]]


def _plain(module: Any, name: str) -> Any:
    """Return one of transformers' functions, without the wrappers that send it to a package of kernels."""
    function = getattr(module, name)
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _fla(module: str, name: str, tensor: Tensor) -> Any:
    found = tensor.is_cuda and importlib.util.find_spec("fla")
    return getattr(importlib.import_module(f"fla.ops.{module}"), name) if found else None


def of(shape: StateShape, arguments: Sequence[Any], states: Tensor) -> Peers:
    """Return the peers of an operation with these arguments, whose rows are shared evenly among the states."""
    if isinstance(shape, ConvShape):
        x, weight, bias = arguments
        inputs = torch.cat([states.to(x.dtype), x.unflatten(0, (len(states), -1))], dim=1).mT.contiguous()
        return {
            "transformers": functools.partial(
                _plain(modeling_qwen3_5, "causal_conv1d_fn"), inputs, weight, bias, "silu"
            )
        }
    rows = [part.unflatten(0, (len(states), -1)) for part in arguments if torch.is_tensor(part)]
    return _delta(states, *rows) if shape.delta else _mamba2(states, arguments[-1], *rows)


def _delta(states: Tensor, *rows: Tensor) -> Peers:
    q, k, v, g, beta = rows
    q, k = (part.repeat_interleave(v.shape[2] // part.shape[2], dim=2) for part in (q, k))
    form = "recurrent" if v.shape[1] == 1 else "chunk"
    options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    functions = {
        "transformers": _plain(modeling_qwen3_5, f"torch_{form}_gated_delta_rule"),
        "flash-linear-attention": _fla("gated_delta_rule", f"{form.replace('rec', 'fused_rec')}_gated_delta_rule", v),
    }
    return {name: functools.partial(one, q, k, v, g=g, beta=beta, **options) for name, one in functions.items() if one}


def _mamba2(states: Tensor, layer: Any, *rows: Tensor) -> Peers:
    """flash-linear-attention calls this scan simple GLA. Its inputs are made ready beforehand."""
    x, dt, B, C = rows
    options = {"D": layer.D, "dt_bias": layer.dt_bias, "dt_softplus": True}
    if x.shape[1] == 1:
        update = _plain(modeling_nemotron_h, "mamba2_selective_state_update")
        heads = x.shape[2:]
        options |= {name: getattr(layer, name)[:, None].expand(heads) for name in ("D", "dt_bias")}
        A = layer.A[:, None, None].expand(*heads, B.shape[3])
        step = dt[:, 0, :, None].expand(-1, *heads)
        theirs = functools.partial(update, states.mT.contiguous(), x[:, 0], step, A, B[:, 0], C[:, 0], **options)
    else:
        theirs = functools.partial(
            _plain(modeling_nemotron_h, "mamba2_chunk_scan"), x, dt, layer.A, B, C, 128, **options
        )
    peers: Peers = {"transformers": theirs}
    if scan := _fla("simple_gla", "fused_recurrent_simple_gla" if x.shape[1] == 1 else "chunk_simple_gla", x):
        step = torch.nn.functional.softplus(dt + layer.dt_bias)
        q, k = (part.repeat_interleave(x.shape[2] // part.shape[2], dim=2) for part in (C, B))
        peers["flash-linear-attention"] = functools.partial(
            scan, q, k, x * step[..., None], g=step * layer.A, scale=1.0, initial_state=states, output_final_state=True
        )
    return peers
