"""The gated delta rule and Mamba-2 in plain PyTorch: the recurrences themselves, a row at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kvboost_triton.recurrence import NORM_EPS, Mamba2, StateBatch, scan_shape

# From a state and rows of q, k, v, log decay and rate, to the next state and the rows' outputs.
Advance = Callable[[bool, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def by_rows(delta: bool, state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    outs = []
    for q, k, v, decay, rate in zip(*rows, strict=True):
        state = state * decay.exp()[:, None, None]
        if delta:
            v = v - (k[:, None] @ state)[:, 0]
        state = state.addcmul_(k[:, :, None], (v * rate[:, None])[:, None])
        outs.append((q[:, None] @ state)[:, 0])
    return state, torch.stack(outs)


def _scan(advance: Advance, delta: bool, states: Tensor, batch: StateBatch, *rows: Tensor) -> Tensor:
    q, k, v, decay, rate = rows
    rows = *(part.repeat_interleave(v.shape[1] // q.shape[1], dim=1) for part in (q, k)), v, decay, rate
    out = v.new_empty(v.shape)
    for start, stop, use in batch.sequences():
        state = (states[use.source] if use.source >= 0 else torch.zeros_like(states[0])).to(v.dtype)
        done = start
        for end, slot in [*sorted((start + row + 1, slot) for row, slot in use.saves), (stop, None)]:
            if done < end:
                state, out[done:end] = advance(delta, state, *(part[done:end] for part in rows))
            if slot is not None:
                states[slot] = state
            done = end
    return out


def _precise(*parts: Tensor) -> list[Tensor]:
    return [part.to(torch.promote_types(parts[0].dtype, torch.float32)) for part in parts]


def delta_by(
    advance: Advance, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, batch: StateBatch
) -> Tensor:
    batch.check(len(v), states, scan_shape(q, k, v, [g, beta]))
    q, k = (part * (part.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() for part in _precise(q, k))
    return _scan(advance, True, states, batch, q * q.shape[2] ** -0.5, k, *_precise(v, g, beta)).to(v.dtype)


def mamba2_by(
    advance: Advance, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, layer: Mamba2, states: Tensor, batch: StateBatch
) -> Tensor:
    batch.check(len(x), states, scan_shape(C, B, x, [dt], layer))
    values, dt, B, C = _precise(x, dt, B, C)
    step = torch.nn.functional.softplus(dt + layer.dt_bias).clamp(*layer.limits)
    out = _scan(advance, False, states, batch, C, B, values, step * layer.A, step)
    return (out + layer.D[:, None] * values).to(x.dtype)


def gated_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, batch: StateBatch) -> Tensor:
    """Run the gated delta rule, with q and k normalised first.

    For each row: S = exp(g) S; S += beta k (v - k S); out = q S / sqrt(key size).
    """
    return delta_by(by_rows, q, k, v, g, beta, states, batch)


def mamba2_scan(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, layer: Mamba2, states: Tensor, batch: StateBatch
) -> Tensor:
    """Run Mamba-2's scan. For each row: S = exp(step A) S + step B x; out = C S + D x."""
    return mamba2_by(by_rows, x, dt, B, C, layer, states, batch)
