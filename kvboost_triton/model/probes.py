"""Partial forward passes that score a sequence's moved tokens. Each leaves its rows' KV unfinished."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost_triton.batch import PagedBatch, slots_of
from kvboost_triton.layers.attention import Layer, StopForward
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.model.ranks import mirrored
from kvboost_triton.model.step import Rows

DEVIATION_LAYER = 1  # the first whose keys and values depend on other tokens


@mirrored
def attention_mass(model: PagedModel, rows: Rows, written: NDArray[np.bool_], asking: int, layers: list[int]) -> Tensor:
    """[layers, kv_heads, positions]: the attention that the last `asking` rows pay to each position.

    `written` marks the positions that hold KV. The rest are cut out of a table of one-token pages.
    """
    seen = written.copy()
    seen[rows.positions] = True
    positions = np.flatnonzero(seen).astype(np.int32)
    ranks = np.searchsorted(positions, rows.positions).astype(np.int32)
    table = slots_of(rows.pages, positions, model.page_size)
    # With no row counted as a decode, one compiled kernel serves every probe.
    batch = dataclasses.replace(PagedBatch.build([ranks], [table], model.upload), decodes=0)
    askers = PagedBatch.build([ranks[-asking:]], [table], model.upload)
    slots, masses = model.upload(table[ranks]), []

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pages = [plane.flatten(0, 1)[:, None] for plane in model.planes[layer.number]]
        model.ops.kv_write(k, v, *pages, slots)
        out, lse = model.ops.paged_attention(q, *pages, batch, return_lse=layer.number in layers, **layer.options)
        if lse is not None:
            masses.append(model.ops.attention_mass(q[-asking:], pages[0], lse[-asking:], askers, **layer.options))
        if layer.number == layers[-1]:
            raise StopForward
        return out

    model.trial(attend, rows.tokens, rows.positions, rows.long_rope)
    spread = masses[0].new_zeros((len(masses), model.kv_heads, len(seen)))
    spread[..., model.upload(positions)] = torch.stack(masses)
    return model.ranks.total(spread) if model.ranks else spread


@mirrored
def deviation(model: PagedModel, rows: Rows, moved: NDArray[np.bool_]) -> Tensor:
    """[rows]: how far each `moved` row's values at an early layer are from what its true context gives.

    The earlier layers are computed in full, so every position before the last row must be written or among the rows.
    """
    batch = PagedBatch.build([rows.positions], [rows.pages], model.upload)
    own = slots_of(rows.pages, rows.positions, model.page_size)
    (slots, stored), scores = model.upload(np.stack([own, np.where(moved, own, -1)])), []

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer.number == min(DEVIATION_LAYER, len(model.layers) - 1):
            scores.append(model.ops.deviation(v, model.planes[layer.number][1], stored))
            raise StopForward
        return model.attend_in_pool(batch, slots, layer, q, k, v)

    model.trial(attend, rows.tokens, rows.positions, rows.long_rope)
    return model.ranks.total(scores[0]) if model.ranks else scores[0]
