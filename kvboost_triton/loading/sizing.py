"""How large the pool is, and how long a context can be beside it."""

from __future__ import annotations

import torch

from kvboost_triton import device as devices
from kvboost_triton.cache.store import DEFAULT_CACHE_BYTES
from kvboost_triton.loading.memory_plan import activation_bytes
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.options import EngineOptions

POOL_SHARE = 0.5  # of the memory that the weights and a step's activations leave
OVERFLOW_SHARE = 0.5  # of the host's memory, for one context


def pool_pages(model: PagedModel, options: EngineOptions) -> int:
    if model.plan:
        return model.plan.pages
    free = devices.free_bytes(model.device)
    most = min(free // model.page_bytes, ((1 << 31) - 1) // model.page_size)
    if options.num_blocks:
        if options.num_blocks > most:
            raise ValueError(
                f"num_blocks={options.num_blocks} does not fit on {model.device}: there is room for {most} at most"
            )
        return options.num_blocks
    activations = activation_bytes(model.module, options, model.dtype.itemsize)
    room = int(max(free - activations, free / 4) * POOL_SHARE) // model.page_bytes
    if room < 1:
        raise ValueError(f"the model leaves no room for a cache on {model.device}: {free} bytes are free")
    cache = (options.max_cache_bytes or DEFAULT_CACHE_BYTES) // model.page_bytes
    return min(room, most, cache + options.max_batch_size * -(-model.context_length // model.page_size))


def length_limit(model: PagedModel, pages: int) -> tuple[int, str]:
    """The most tokens in a sequence, and what to call that limit."""
    spare = int(devices.free_bytes(torch.device("cpu")) * OVERFLOW_SHARE) // model.layout.row_bytes
    capacity = spare + pages * model.page_size * devices.has_own_memory(model.device)
    capacity = max(0 if model.ranks else capacity, pages * model.page_size)
    where = "the pool, under tensor_parallel" if model.ranks else "the pool and half of the host's memory"
    return min(
        (model.context_length, f"the model's context length of {model.context_length}"),
        (capacity, f"the {capacity} whose KV fits {where}"),
    )
