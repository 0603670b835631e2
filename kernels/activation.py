"""Computes the middle of a gated MLP: activation(gate) * up, in fp32 and rounded once.

    gate, up   [..., size], with contiguous rows; they may be the halves of one product
    returns    their shape, contiguous

Bound by bytes: two are read for each one written.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.launch import Launch, needs_gpu, planned

BLOCK = 1024
# Both activations are x * sigmoid(x * (a + b * x * x)).
_FACTORS = {"silu": (1.0, 0.0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}


@triton.jit
def _gated_activation(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    size: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate_ptr + row * gate_stride + channels, mask=channels < size, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + channels, mask=channels < size, other=0.0).to(tl.float32)
    out = x / (1 + tl.exp(tl.minimum(-x * (a + b * x * x), 80.0))) * up
    tl.store(out_ptr + row * size + channels, out.to(out_ptr.dtype.element_ty), mask=channels < size)


@planned
def _plan(gate: Tensor, up: Tensor, kind: str) -> Launch:
    if kind not in _FACTORS:
        raise ValueError(f"the activation must be one of {', '.join(_FACTORS)}, not {kind!r}")
    if gate.shape != up.shape or gate.stride(-1) != 1 or up.stride(-1) != 1:
        raise ValueError(f"gate and up need one shape and contiguous rows, not {list(gate.shape)} and {list(up.shape)}")
    size = gate.shape[-1]
    a, b = _FACTORS[kind]
    gate = gate.view(-1, size)
    up = up.view(-1, size)
    strides = {"gate_stride": gate.stride(0), "up_stride": up.stride(0)}
    return Launch(_gated_activation, (len(gate), -(-size // BLOCK)), **strides, size=size, a=a, b=b, BLOCK=BLOCK)


@needs_gpu
def gated_activation(gate: Tensor, up: Tensor, kind: str = "silu") -> Tensor:
    """Multiply `up` by an activation of `gate`: "silu" or "gelu_tanh"."""
    shape = gate.shape
    out = gate.new_empty(shape)
    if len(shape) > 2 and (len(shape) > 3 or shape[0] > 1) and shape == up.shape:  # the rows may have no one stride
        gate = gate.flatten(0, -2)
        up = up.flatten(0, -2)
    _plan(gate, up, kind)(gate, up, out)
    return out
