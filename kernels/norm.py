"""Computes RMSNorm, x / sqrt(mean(x * x) + eps) * (offset + weight), in fp32 and rounded once.

    x         [..., size], any strides in its last three dimensions
    weight    [size]
    returns   x's shape, contiguous

With a `residual`, x + residual is rounded, returned too, and normalised in x's place.
Bound by bytes: each is read once and written once.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.launch import Launch, needs_gpu, planned
from kvboost_triton.kernels.scores import load_rows
from kvboost_triton.kernels.tiles import padded

TILE_ELEMENTS = 2048
MAX_SIZE = 1 << 15  # a vector has to fit a program's registers


@triton.jit(do_not_specialize=["count", "inner"])
def _rms_norm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    inner: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    channels = tl.arange(0, WIDTH)
    start = (vector // inner).to(tl.int64) * strides[0] + (vector % inner).to(tl.int64) * strides[1]
    at = start[:, None] + channels[None, :].to(tl.int64) * strides[2]
    x = load_rows(x_ptr + at, vector < count, SIZE, WIDTH).to(tl.float32)
    at = vector.to(tl.int64)[:, None] * SIZE + channels[None, :]
    mask = (vector < count)[:, None] & (channels < SIZE)[None, :]
    if residual_ptr is not None:
        total = (x + tl.load(residual_ptr + at, mask=mask, other=0.0).to(tl.float32)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + at, total, mask=mask)
        x = total.to(tl.float32)
    weight = tl.load(weight_ptr + channels, mask=channels < SIZE, other=0.0).to(tl.float32)
    out = x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None] * (weight + offset)[None, :]
    tl.store(out_ptr + at, out.to(out_ptr.dtype.element_ty), mask=mask)


@planned
def _plan(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float) -> Launch:
    size = x.shape[-1]
    if x.ndim < 2 or weight.shape != (size,) or not weight.is_contiguous() or size > MAX_SIZE:
        raise ValueError(
            f"expected rows of at most {MAX_SIZE} and a weight for each column, "
            f"not {list(x.shape)} and {list(weight.shape)}"
        )
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        raise ValueError(f"the residual must be {x.dtype} {list(x.shape)}, not {residual.dtype} {list(residual.shape)}")
    x = x.view(-1, *x.shape[-2:])
    count = x.shape[0] * x.shape[1]
    width = padded(size)
    vectors = max(1, TILE_ELEMENTS // width)
    return Launch(
        _rms_norm,
        (-(-count // vectors),),
        strides=x.stride(),
        count=count,
        inner=x.shape[1],
        eps=float(eps),
        offset=float(offset),
        SIZE=size,
        WIDTH=width,
        VECTORS=vectors,
        num_warps=min(32, vectors * width // 512),
    )


@needs_gpu
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Normalise the last dimension. Gemma keeps its weights less one, and so takes an `offset` of 1."""
    out = x.new_empty(x.shape)
    x = x.flatten(0, -3) if x.ndim > 3 else x
    _plan(x, None, weight, eps, offset)(x, weight, out, None, None)
    return out


@needs_gpu
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return x + residual, and that sum normalised."""
    x = x.contiguous()
    residual = residual.contiguous()
    total = torch.empty_like(x)
    out = torch.empty_like(x)
    _plan(x, residual, weight, eps, offset)(x, weight, out, residual, total)
    return total, out
