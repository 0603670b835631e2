"""W4A16: activations in 16 bits times weights in 4, dequantised in registers and summed in fp32.

    x         [rows, inputs]
    weights   see `w4.Weights`
    returns   [rows, outputs]

Up to 16 rows it is bound by the bytes of the weights, each of which is read once. There are three
fused forms: a GEMV for one row, tensor-core tiles of 16 rows, and larger tiles. When there are too few tiles to fill
the card, the inputs are split among programs and a second kernel adds their parts in a fixed order. With
many rows, dequantising once and calling cuBLAS is faster. All forms multiply by the very same weights.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.launch import needs_card
from kvboost_triton.kernels.tiles import current_card, matmul_tile
from kvboost_triton.w4 import SCRATCH_WEIGHTS, Weights, fp32_sums

MAX_SPLITS = 16
MIN_SPLIT_INPUTS = 512


@triton.jit
def _weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    scale_stride: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The [outputs, INPUTS] tile of a block of inputs. GROUP is 0 where one group has all of them."""
    dtype: tl.constexpr = scales.dtype.element_ty
    # A code that is OR-ed into this pattern reads as 128 + code in bf16, and as 1024 + code in fp16.
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    MAGIC: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    OUTPUTS: tl.constexpr = output.shape[0]
    SPAN: tl.constexpr = GROUP if GROUP > 0 and GROUP < INPUTS else INPUTS

    first = (output.to(tl.int64) * blocks + block) * (INPUTS // 8)
    words = tl.load(codes + first[:, None] + tl.arange(0, INPUTS // 8)[None, :])
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)) & 0x000F000F | MAGIC * 0x10001
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(half, bitcast=True)

    at = output[:, None] + tl.arange(0, INPUTS // SPAN)[None, :] * scale_stride
    if GROUP:
        at += block * INPUTS // GROUP * scale_stride
    zero = (tl.load(zeros + at).to(tl.int16) | MAGIC).to(tl.int16).to(half, bitcast=True)
    steps = tl.reshape(halves, (OUTPUTS, INPUTS // SPAN, SPAN)) - zero[:, :, None]
    return tl.reshape(steps.to(dtype) * tl.load(scales + at)[:, :, None], (OUTPUTS, INPUTS))


@triton.jit(do_not_specialize=["rows", "blocks"])
def _awq_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    blocks: tl.tensor,
    scale_stride: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, output = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split, splits = tl.program_id(2), tl.num_programs(2)
    # Rows and outputs past the end repeat the last one, and are not stored. So the loop needs no mask.
    clamped = tl.minimum(output, outputs - 1)
    x += (tl.minimum(row, rows - 1).to(tl.int64) * blocks * INPUTS)[:, None] + tl.arange(0, INPUTS)[None, :]
    acc = tl.zeros((OUTPUTS, INPUTS if ROWS == 1 else ROWS), tl.float32)
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        w = _weights(codes, scales, zeros, clamped, block, blocks, scale_stride, INPUTS, GROUP)
        a = tl.load(x + block * INPUTS)
        if ROWS == 1:
            acc += w.to(tl.float32) * a.to(tl.float32)
        else:
            acc = tl.dot(w, tl.trans(a), acc)
    result = tl.sum(acc, 1)[None, :] if ROWS == 1 else tl.trans(acc)
    if bias is not None:
        result += tl.where(split == 0, tl.load(bias + clamped).to(tl.float32), 0.0)[None, :]
    at = (split * rows + row).to(tl.int64)[:, None] * outputs + output[None, :]
    mask = (row < rows)[:, None] & (output < outputs)[None, :]
    if splits == 1:
        tl.store(out + at, result.to(out.dtype.element_ty), mask)
    else:
        tl.store(partial + at, result, mask)


@triton.jit(do_not_specialize=["splits"])
def _awq_reduce(partial: tl.tensor, out: tl.tensor, size: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(partial + split * size + at, mask=at < size, other=0.0)
    tl.store(out + at, total.to(out.dtype.element_ty), mask=at < size)


@triton.jit(do_not_specialize=["blocks"])
def _awq_dequantise(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    blocks: tl.tensor,
    scale_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    block, output = tl.program_id(0) % blocks, tl.program_id(0) // blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    w = _weights(codes, scales, zeros, tl.minimum(output, outputs - 1), block, blocks, scale_stride, INPUTS, GROUP)
    at = ((output.to(tl.int64) * blocks + block) * INPUTS)[:, None] + tl.arange(0, INPUTS)[None, :]
    tl.store(out + at, w, (output < outputs)[:, None])


def _blocks(weights: Weights, widest: int) -> dict[str, int]:
    """Blocks of inputs that divide them evenly, and either hold whole groups or lie within one."""
    group = weights.group
    width = math.gcd(widest, weights.inputs if group & (group - 1) == 0 else group)
    return {
        "blocks": weights.inputs // width,
        "scale_stride": weights.scales.stride(0),
        "INPUTS": width,
        "GROUP": 0 if group == weights.inputs else group,
        "enable_fp_fusion": True,
    }


@needs_card
def awq_dequantise(weights: Weights) -> Tensor:
    """Unpack 4-bit weights to [outputs, inputs], in the dtype of the scales."""
    weights.check()
    out, blocks = weights.scales.new_empty((len(weights.codes), weights.inputs)), _blocks(weights, 256)
    tile = 4096 // blocks["INPUTS"]  # 16 bytes of codes for each thread
    _awq_dequantise[(-(-len(out) // tile) * blocks["blocks"],)](*weights, out, len(out), OUTPUTS=tile, **blocks)
    return out


@needs_card
def awq_matmul(x: Tensor, weights: Weights, bias: Tensor | None = None) -> Tensor:
    """x @ w.T + bias, for x of [rows, inputs]."""
    weights.check(x, bias)
    card, rows, outputs = current_card(), len(x), len(weights.codes)
    x, out = x.contiguous(), x.new_empty((rows, outputs))
    tile = None if x.dtype == torch.float32 else matmul_tile(card.arch, rows)
    if not rows:
        return out
    if tile is None:
        step = max(1, SCRATCH_WEIGHTS // weights.inputs // 128) * 128
        for start in range(0, outputs, step):
            w, target = awq_dequantise(weights.outputs(start, start + step)).T, out[:, start : start + step]
            with fp32_sums(x):
                torch.mm(x, w, out=target) if bias is None else torch.addmm(
                    bias[start : start + step], x, w, out=target
                )
        return out

    grid = -(-rows // tile.rows), -(-outputs // tile.outputs)
    splits = max(1, min(4 * card.processors // math.prod(grid), MAX_SPLITS, weights.inputs // MIN_SPLIT_INPUTS))
    partial = x.new_empty((splits if splits > 1 else 0, rows, outputs), dtype=torch.float32)
    _awq_matmul[*grid, splits](
        x.clone() if x.data_ptr() % 16 else x,  # another alignment would compile again, with narrow loads
        *weights,
        bias,
        out,
        partial,
        rows,
        outputs,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
        **_blocks(weights, tile.inputs),
    )
    if splits > 1:
        _awq_reduce[(-(-out.numel() // 512),)](partial, out, out.numel(), splits, BLOCK=512, enable_fp_fusion=True)
    return out
