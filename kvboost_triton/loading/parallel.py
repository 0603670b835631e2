"""Where the ranks of a tensor-parallel engine meet, and part ways."""

from __future__ import annotations

import dataclasses
import sys

from kvboost_triton.loading import sharding, sizing
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.model.ranks import Ranks
from kvboost_triton.options import EngineOptions


def join(model: PagedModel, options: EngineOptions) -> EngineOptions:
    """On rank 0, returns the options that suit every rank. The others serve it, and exit when it closes."""
    ranks = Ranks(model.device)
    pages, moves_keys = ranks.least(sizing.pool_pages(model, options), model.moves_keys)
    sharding.connect(model.module, ranks)
    model.ranks, model.moves_keys = ranks, bool(moves_keys)
    if ranks.rank:
        ranks.follow(model)
        sys.exit(0)
    return dataclasses.replace(options, num_blocks=pages)
