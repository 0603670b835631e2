"""How large the pool is, and how long a context can be beside it."""

from __future__ import annotations

import torch

from kvboost_triton import device as devices
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.loading.memory_plan import activation_bytes
from kvboost_triton.loading.placement import Placed
from kvboost_triton.options import DEFAULT_CACHE_BYTES, EngineOptions

POOL_SHARE = 0.5  # of the memory that the weights and a step's activations leave
DRAFT_POOL_SHARE = 1 / 32  # of the device's free memory
OVERFLOW_SHARE = 0.5  # of the host's memory, for one context


def _full_batch_pages(pool: KVPool, options: EngineOptions) -> int:
    return options.max_batch_size * -(-pool.spec.context_length // pool.page_size)


def pool_pages(placed: Placed, pool: KVPool, options: EngineOptions) -> int:
    if placed.plan:
        return placed.plan.pages
    free = devices.free_bytes(placed.device)
    most = min(free // pool.page_bytes, ((1 << 31) - 1) // pool.page_size)
    if options.num_blocks:
        if options.num_blocks > most:
            raise ValueError(
                f"num_blocks={options.num_blocks} does not fit on {placed.device}: there is room for {most} at most"
            )
        return options.num_blocks
    activations = activation_bytes(placed.module, options, pool.spec.dtype.itemsize)
    room = int(max(free - activations, free / 4) * POOL_SHARE) // pool.page_bytes
    if room < 1:
        raise ValueError(f"the model leaves no room for a cache on {placed.device}: {free} bytes are free")
    cache = (options.max_cache_bytes or DEFAULT_CACHE_BYTES) // pool.page_bytes
    return min(room, most, cache + _full_batch_pages(pool, options))


def draft_pages(placed: Placed, pool: KVPool, options: EngineOptions) -> int:
    if placed.plan:
        return placed.plan.pages
    room = int(devices.free_bytes(placed.device) * DRAFT_POOL_SHARE) // pool.page_bytes
    return max(1, min(room, _full_batch_pages(pool, options)))


def length_limit(pool: KVPool, options: EngineOptions) -> tuple[int, str]:
    """The most tokens in a sequence, and what to call that limit."""
    spec, in_pool = pool.spec, (pool.split.pages - 1 if pool.split else pool.size) * pool.page_size
    on_host = int(devices.free_bytes(torch.device("cpu")) * OVERFLOW_SHARE) // pool.layout.row_bytes
    if options.tensor_parallel:
        capacity, where = in_pool, "the pool, under tensor_parallel"
    else:
        capacity = in_pool + on_host if devices.has_own_memory(spec.device) else max(in_pool, on_host)
        where = "the pool and half of the host's memory"
    limiter = "the engine's context_length" if options.context_length else "the model's context length"
    return min(
        (spec.context_length, f"{limiter} of {spec.context_length}"),
        (capacity, f"the {capacity} whose KV fits {where}"),
    )
