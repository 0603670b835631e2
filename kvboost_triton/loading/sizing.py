"""How large the pool is, and how long a context can be beside it."""

from __future__ import annotations

import dataclasses

import torch

from kvboost_triton import device as devices
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.layers.parts import layers_of, tensors
from kvboost_triton.loading.footprint import WORKSPACE_BYTES, activation_bytes, graph_bytes, kv_width, state_bytes
from kvboost_triton.loading.memory import LEAST_POOL_TOKENS
from kvboost_triton.loading.placement import Placed
from kvboost_triton.loading.pretrained import Loaded
from kvboost_triton.options import DEFAULT_CACHE_BYTES, EngineOptions

POOL_SHARE = 0.5  # of the memory that the weights and a step's activations leave
STATE_SHARE = 0.3  # the most of the free memory, for recurrent states
DRAFT_POOL_SHARE = 1 / 32  # of the device's free memory
OVERFLOW_SHARE = 0.5  # of the host's memory, for one context
TOKENS_PER_REQUEST, LARGEST_BATCH = 1024, 256  # of a batch that is made to match the memory


def gpu_share(options: EngineOptions, device: torch.device) -> float | None:
    return options.memory_share if devices.has_own_memory(device) else None


def matching_batch(loaded: Loaded, options: EngineOptions, device: torch.device) -> int:
    """How many requests run at once, where the caller has not said: a power of two that the pool has room for."""
    model = loaded.model
    batch = options.max_batch_size
    if not (share := gpu_share(options, device)) or options.tensor_parallel or not layers_of(model):
        return batch
    itemsize = (getattr(torch, options.dtype) if options.dtype else model.dtype).itemsize
    config = model.config
    weights = [
        (tensor.device, tensor.numel() * (itemsize if tensor.dtype == model.dtype else tensor.itemsize))
        for tensor in tensors(model)
    ]
    free = devices.free_bytes(device) + sum(size for place, size in weights if place == device)
    budget = options.streaming_config and options.streaming_config.vram_budget_bytes
    room = min(share * free, budget or free) - sum(size for _, size in weights)
    token = itemsize * sum(kv_width(layer, config.get_text_config()) for layer in layers_of(model) or ())
    while batch < LARGEST_BATCH:
        larger = dataclasses.replace(options, max_batch_size=2 * batch)
        pool = room - activation_bytes(model, larger, itemsize) - graph_bytes(model, larger, itemsize)
        if options.num_blocks:
            pool = min(pool, options.num_blocks * options.block_size * token)
        if pool < 2 * batch * (TOKENS_PER_REQUEST * token + 2 * state_bytes(model)):
            break
        batch *= 2
    return batch


def _full_batch_pages(pool: KVPool, options: EngineOptions) -> int:
    return options.max_batch_size * -(-pool.spec.context_length // pool.page_size)


def max_states(placed: Placed, pool: KVPool, options: EngineOptions, share: float = STATE_SHARE) -> int:
    """How many requests get room for a recurrent state."""
    if placed.plan:
        return placed.plan.max_states
    room = int(share * devices.free_bytes(placed.device)) // (2 * pool.spec.state_bytes)
    return max(1, min(options.max_batch_size, room))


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
    if (share := gpu_share(options, placed.device)) and room:
        spec = pool.spec
        graphs = graph_bytes(placed.module, options, spec.dtype.itemsize) if spec.capturable else 0
        usable = free - activations - graphs - WORKSPACE_BYTES
        spare = options.spare_bytes(int((1 - share) * (free + spec.weight_bytes)), usable, pool.page_bytes)
        least = -(-min(LEAST_POOL_TOKENS, spec.context_length) // pool.page_size)
        return min(most, max((usable - spare) // pool.page_bytes, min(room, least)))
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
    spec = pool.spec
    in_pool = (pool.window_pages.layout.pages - 1 if pool.window_pages else pool.size) * pool.page_size
    on_host = int(devices.free_bytes(torch.device("cpu")) * OVERFLOW_SHARE) // pool.layout.row_bytes
    if options.tensor_parallel:
        capacity = in_pool
        where = "the pool, under tensor_parallel"
    else:
        capacity = in_pool + on_host if devices.has_own_memory(spec.device) else max(in_pool, on_host)
        where = "the pool and half of the host's memory"
    limiter = "the engine's context_length" if options.context_length else "the model's context length"
    return min(
        (spec.context_length, f"{limiter} of {spec.context_length}"),
        (capacity, f"the {capacity} whose KV fits {where}"),
    )
