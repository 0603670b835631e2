"""The middle of a gated MLP: activation(gate) * up, in fp32 and rounded once.

    gate, up   [..., size], with contiguous rows; they may be the halves of one product
    returns    their shape, contiguous

Bound by bytes: two are read for each one written.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.launch import needs_card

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
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate_ptr + row * gate_stride + channels, mask=channels < size, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + channels, mask=channels < size, other=0.0).to(tl.float32)
    out = x / (1 + tl.exp(tl.minimum(-x * (a + b * x * x), 80.0))) * up
    tl.store(out_ptr + row * size + channels, out.to(out_ptr.dtype.element_ty), mask=channels < size)


@needs_card
def gated_activation(gate: Tensor, up: Tensor, kind: str = "silu") -> Tensor:
    """Multiply `up` by an activation of `gate`: "silu" or "gelu_tanh"."""
    if gate.shape != up.shape or gate.stride(-1) != 1 or up.stride(-1) != 1:
        raise ValueError(f"gate and up need one shape and contiguous rows, not {list(gate.shape)} and {list(up.shape)}")
    out, size = gate.new_empty(gate.shape), gate.shape[-1]
    gate, up = gate.reshape(-1, size), up.reshape(-1, size)
    _gated_activation[len(gate), -(-size // BLOCK)](
        gate, up, out, gate.stride(0), up.stride(0), size, *_FACTORS[kind], BLOCK=BLOCK, enable_fp_fusion=True
    )
    return out
