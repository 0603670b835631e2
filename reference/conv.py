"""The causal convolution in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from kvboost_triton.recurrence import StateBatch, conv_shape


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, batch: StateBatch, silu: bool = False
) -> Tensor:
    """Convolve each channel over its sequence's rows. A state is the inputs before the next row, the oldest first."""
    batch.check(len(x), states, conv_shape(x, weight, bias, silu))
    out = x.new_empty(x.shape)
    carried = weight.shape[1] - 1
    for start, stop, use in batch.sequences():
        before = states[use.source] if use.source >= 0 else torch.zeros_like(states[0])
        inputs = torch.cat([before, x[start:stop]])
        total = sum(inputs[tap : tap + stop - start] * weight[:, tap] for tap in range(carried + 1))
        result = torch.as_tensor(total if bias is None else total + bias)
        out[start:stop] = torch.nn.functional.silu(result) if silu else result
        for row, slot in use.saves:
            states[slot] = inputs[row + 1 : row + 1 + carried]
    return out
