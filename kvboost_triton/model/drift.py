"""A whole forward pass that also measures drift. Where it finds none, its rows and logits are final."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvboost_triton.batch import slots_of
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import LayerSpec
from kvboost_triton.model import forward
from kvboost_triton.model.forward import PackedModel
from kvboost_triton.model.step import DriftProbe, ScheduledSequence, StepOutput


def measure(
    model: PackedModel, pool: KVPool, rows: ScheduledSequence, probe: DriftProbe, over_ranks: Callable[[Tensor], Tensor]
) -> tuple[StepOutput, Tensor]:
    """Compute the rows. Also returns a mark for each position that is to be repaired."""
    inputs, batch, _ = forward.pack(model, pool, [rows])
    assert batch is not None
    table = slots_of(rows.pages, np.arange(len(probe.spans), dtype=np.int32), pool.page_size)
    askers = pool.batch([rows.positions[-probe.asking :]], [table], by_slot=True)
    sampled = pool.upload(probe.sampled)
    stored = np.where(probe.sampled < 0, -1, table[rows.positions])
    drifts = list[Tensor]()
    masses = list[Tensor]()

    def attend(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer.number not in probe.layers:
            return pool.attend(layer, q, k, v, batch=batch, slots=inputs.slots)
        drifts.append(pool.deviation(layer, v, stored, cosine=True))
        out, lse = pool.attend_with_lse(layer, q, k, v, batch, inputs.slots)
        masses.append(pool.attention_mass(layer, q[-probe.asking :], lse[-probe.asking :], askers))
        return out

    output = forward.compute(model, pool, inputs, None, [(attend, len(rows.tokens))])
    drift = over_ranks(torch.stack(drifts))
    mass = over_ranks(torch.cat(masses))
    scores = pool.ops.repair_scores(mass, drift, sampled, pool.upload(probe.spans), probe.budget)
    return output, pool.ops.choose_repair(scores, probe.budget)
