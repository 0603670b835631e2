"""A name for all that a model's KV depends on, which stays the same from process to process."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from kvboost_triton.layers import rope
from kvboost_triton.model.runner import Runner

_PIECE_BYTES = 64 << 20
_IRRELEVANT = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"}


def _digest(weight: Tensor) -> str:
    digest = hashlib.sha256(f"{weight.dtype} {list(weight.shape)}".encode())
    for piece in weight.detach().reshape(-1).view(torch.uint8).split(_PIECE_BYTES):
        digest.update(piece.cpu().numpy().data)
    return digest.hexdigest()


def identify(runner: Runner, chunk_size: int) -> Callable[[], bytes]:
    """Returns what hashes the config, every weight, the dtype, the bit width and the chunk size.

    Call this between steps. The hashing takes long, and may go on in another thread beside them.
    """
    module, spec = runner.model.module, runner.spec
    settings = module.config.get_text_config()
    # Only what differs from the class's defaults, so that a setting which transformers adds later changes nothing.
    defaults = type(settings)().to_dict()
    config = {
        name: value
        for name, value in settings.to_dict().items()
        if value != defaults.get(name) and name not in _IRRELEVANT and not name.startswith("_")
    }
    weights = module.state_dict()
    # Rounded, since devices differ in the last bit.
    frequencies = [table.astype(np.float16).tolist() for table in rope.frequencies(module, False)]
    # Stored caches are named by these facts. A new one may enter only for models that differ from those so far.
    layers = [[layer.number, layer.scale, layer.window, layer.softcap] for layer in spec.layers]
    rest = [layers, frequencies, spec.moves_keys, str(spec.dtype), runner.pool.layout.bits, chunk_size]

    def hash_all() -> bytes:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
            digests = dict(zip(weights, threads.map(_digest, weights.values()), strict=True))
        facts = [settings.model_type, config, digests, *rest]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).digest()

    return hash_all
