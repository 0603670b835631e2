"""Computes a short causal convolution of each channel over packed rows. Its last inputs carry over to the next step.

    x         [rows, channels]
    weight    [channels, width]
    states    [slots, width - 1, channels] fp32
    batch     see `recurrence.StateBatch`
    returns   [rows, channels]

Bound by bytes. A row is loaded once for each tap, and all but the first come from the cache.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.launch import Launch, needs_gpu, planned
from kvboost_triton.recurrence import StateBatch, conv_shape

ROWS = tl.constexpr(8)
BLOCK = tl.constexpr(128)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["offsets", "sources", "saves"])
def _causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    slot_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = (row < rows)[:, None] & (channel < CHANNELS)[None, :]
    offset = tl.load(offsets + row, mask=row < rows, other=0)[:, None]
    source = tl.load(sources + row, mask=row < rows, other=-1).to(tl.int64)[:, None]
    save = tl.load(saves + row, mask=row < rows, other=-1).to(tl.int64)[:, None]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH):
        back = WIDTH - 1 - tap
        at = (row - back)[:, None] * row_stride + channel[None, :]
        value = tl.load(x + at, mask=exists & (offset >= back), other=0.0).to(tl.float32)
        if tap < WIDTH - 1:
            at = source * slot_stride + (offset + tap) * CHANNELS + channel[None, :]
            value += tl.load(states + at, mask=exists & (offset < back) & (source >= 0), other=0.0)
        if tap > 0:
            tl.store(states + save * slot_stride + (tap - 1) * CHANNELS + channel[None, :], value, exists & (save >= 0))
        total += (
            value * tl.load(weight + channel * WIDTH + tap, mask=channel < CHANNELS, other=0.0).to(tl.float32)[None, :]
        )
    if bias is not None:
        total += tl.load(bias + channel, mask=channel < CHANNELS, other=0.0).to(tl.float32)[None, :]
    if SILU:
        total /= 1 + tl.exp(tl.minimum(-total, 80.0))
    tl.store(out + row[:, None] * CHANNELS + channel[None, :], total.to(out.dtype.element_ty), exists)


@planned
def _plan(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, silu: bool) -> Launch:
    rows, channels = x.shape
    width = weight.shape[1]
    grid = -(-rows // ROWS.value), -(-channels // BLOCK.value)
    strides = {"row_stride": x.stride(0) if rows > 1 else channels, "slot_stride": states.stride(0)}
    return Launch(_causal_conv, grid, rows=rows, **strides, CHANNELS=channels, WIDTH=width, SILU=silu)


@needs_gpu
def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, batch: StateBatch, silu: bool = False
) -> Tensor:
    """Convolve each channel over its sequence's rows. A state is the inputs before the next row, the oldest first."""
    batch.check(len(x), states, conv_shape(x, weight, bias, silu))
    x = x if x.stride(1) == 1 else x.contiguous()
    weight = weight.contiguous()
    out = x.new_empty(x.shape)
    bias = None if bias is None else bias.contiguous()
    _plan(x, weight, bias, states, silu)(x, weight, bias, states, out, batch.offsets, batch.sources, batch.saves)
    return out
