"""Loads the small model that drafts for a large one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from kvboost_triton.loading import pretrained, sizing
from kvboost_triton.loading.prepare import prepare
from kvboost_triton.model.runner import Runner
from kvboost_triton.options import EngineOptions

CACHE_SHARE = 1 / 8  # of max_cache_bytes, and on top of it
_INHERITED = "dtype", "backend", "strict", "chunk_size", "block_size", "max_batch_size", "cuda_graphs"


def load(
    name: str, options: EngineOptions, device: torch.device, tokenizer: Any, hub: Mapping[str, Any]
) -> tuple[Runner, EngineOptions]:
    """Load and prepare a draft model. Returns its runner, and the options for its cache."""
    inherited = {option: getattr(options, option) for option in _INHERITED}
    options = EngineOptions(**inherited, device=str(device), max_cache_bytes=int(options.host_bytes * CACHE_SHARE))
    loaded = pretrained.load(name, options, hub, is_draft=True)
    wanted = tokenizer.get_vocab()
    added = loaded.tokenizer.get_added_vocab()  # a family's special tokens may differ
    if any(wanted.get(token) != id_ for token, id_ in loaded.tokenizer.get_vocab().items() if token not in added):
        raise ValueError(f"the draft model {name} has another tokenizer than the model, so its drafts are of no use")
    return prepare(loaded, options, "draft model", sizing.draft_pages).runner, options
