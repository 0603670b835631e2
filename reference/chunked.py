"""Faster forms of `reference.scan`, for CPUs and old GPUs. They take a chunk of rows at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from kvboost_triton.batch import SHORT_ROWS
from kvboost_triton.recurrence import LEAST_DECAY, Mamba2, StateBatch
from kvboost_triton.reference.scan import by_rows, delta_by, mamba2_by

CHUNK = 64


def _by_chunks(delta: bool, state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    if len(rows[0]) <= SHORT_ROWS:
        return by_rows(delta, state, *rows)
    outs = []
    for q, k, v, decay, rate in zip(*(part.transpose(0, 1).split(CHUNK, dim=1) for part in rows), strict=True):
        decay = decay.clamp(min=LEAST_DECAY)[..., None]
        between = decay.expand(-1, -1, decay.shape[1]).tril(-1).cumsum(1).exp().tril()  # from row j to row i
        since = decay.cumsum(1).exp()
        rate = rate[..., None]
        if delta:
            earlier = rate * (k @ k.mT) * between
            wanted = rate * (v - since * (k @ state))
            written = torch.linalg.solve_triangular(earlier, wanted, upper=False, unitriangular=True)
        else:
            written = rate * v
        outs.append(since * (q @ state) + ((q @ k.mT) * between) @ written)
        state = state * since[:, -1:] + k.mT @ (written * between[:, -1, :, None])
    return state, torch.cat(outs, dim=1).transpose(0, 1)


def gated_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, batch: StateBatch) -> Tensor:
    """Compute what `scan.gated_delta` does."""
    return delta_by(_by_chunks, q, k, v, g, beta, states, batch)


def mamba2_scan(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, layer: Mamba2, states: Tensor, batch: StateBatch
) -> Tensor:
    """Compute what `scan.mamba2_scan` does."""
    return mamba2_by(_by_chunks, x, dt, B, C, layer, states, batch)
