"""Partial forward passes that score a sequence's moved tokens. Each leaves its rows' KV unfinished."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost_triton.batch import slots_of
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import LayerSpec
from kvboost_triton.layers.attention import StopForward
from kvboost_triton.model.forward import PackedModel
from kvboost_triton.model.step import ScheduledSequence

DEVIATION_LAYER = 1  # the first whose keys and values depend on other tokens


class AttentionProbe(NamedTuple):
    """Scores each position by the attention that the last `asking` rows pay to it in some layers."""

    rows: ScheduledSequence
    written: NDArray[np.bool_]  # the positions that hold KV. The others are left out of attention
    asking: int
    layers: Sequence[int]

    @property
    def tokens(self) -> int:
        return len(self.rows.tokens)

    def run(self, model: PackedModel, pool: KVPool) -> Tensor:
        rows = self.rows
        asking = self.asking
        seen = self.written.copy()
        seen[rows.positions] = True
        positions = np.flatnonzero(seen).astype(np.int32)
        ranks = np.searchsorted(positions, rows.positions).astype(np.int32)
        table = slots_of(rows.pages, positions, pool.page_size)
        batch, askers = (pool.batch([queries], [table], by_slot=True) for queries in (ranks, ranks[-asking:]))
        slots = pool.upload(table[ranks])
        masses = []

        def attend(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out, lse = pool.attend_with_lse(layer, q, k, v, batch, slots, by_slot=True)
            if layer.number in self.layers:
                masses.append(pool.attention_mass(layer, q[-asking:], lse[-asking:], askers))
            if layer.number == self.layers[-1]:
                raise StopForward
            return out

        model.dry_run(attend, rows.tokens, rows.positions, rows.long_rope, adapter=rows.adapter)
        scores = masses[0].new_zeros(len(seen))
        scores[pool.upload(positions)] = torch.cat(masses).sum(0)
        return scores


class DeviationProbe(NamedTuple):
    """Scores each moved position by how far its values at an early layer are from what its true context gives.

    The earlier layers are computed in full, so every position before the last row must be written or among the rows.
    """

    passes: Sequence[ScheduledSequence]  # consecutive positions, in passes that each fit a step
    moved: NDArray[np.bool_]  # by position

    @property
    def tokens(self) -> int:
        return sum(len(rows.tokens) for rows in self.passes)

    def run(self, model: PackedModel, pool: KVPool) -> Tensor:
        scores = torch.cat([self._run_pass(model, pool, rows) for rows in self.passes])
        return torch.nn.functional.pad(scores, (int(self.passes[0].positions[0]), 0))

    def _run_pass(self, model: PackedModel, pool: KVPool, rows: ScheduledSequence) -> Tensor:
        batch = pool.batch([rows.positions], [rows.pages])
        places = slots_of(rows.pages, rows.positions, pool.page_size)
        slots = pool.upload(places)
        stored = np.where(self.moved[rows.positions], places, -1)
        scores = []

        def attend(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if layer.number == min(DEVIATION_LAYER, len(pool.spec.stored_layers) - 1):
                scores.append(pool.deviation(layer, v, stored))
                raise StopForward
            return pool.attend(layer, q, k, v, batch=batch, slots=slots)

        model.dry_run(attend, rows.tokens, rows.positions, rows.long_rope, adapter=rows.adapter)
        return scores[0]


Probe = AttentionProbe | DeviationProbe
