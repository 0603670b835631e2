"""What `cache_stats` and `paged_stats` report."""

from __future__ import annotations

from collections import Counter

import numpy as np

from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.results import Origin
from kvboost_triton.runtime.request import Request

_COUNTS = (
    "cache_hits",
    "approximate_hits",
    "cache_misses",
    "host_hits",
    "disk_hits",
    "remote_hits",
    "prompt_tokens",
    "cached_tokens",
    "recomputed_tokens",
    "probed_tokens",
    "computed_tokens",
    "drafted_tokens",
    "accepted_tokens",
)


def count_prompt(counts: Counter[str], request: Request, chunk_size: int) -> None:
    """Enter a request whose prompt has been read. A chunk of it is a hit if most of that chunk was found."""
    if request.uses_cache:
        starts = np.arange(0, request.prompt_length, chunk_size)
        sizes = np.diff(starts, append=request.prompt_length)
        exact, found = (
            int(
                (
                    2 * np.diff(np.flatnonzero(missed).searchsorted(starts), append=np.count_nonzero(missed)) < sizes
                ).sum()
            )
            for missed in (request.origins != Origin.PREFIX.value, request.origins == Origin.NEW.value)
        )
        counts.update(cache_hits=exact, approximate_hits=found - exact, cache_misses=len(starts) - found)
    counts.update(
        prompt_tokens=request.prompt_length,
        cached_tokens=request.cached_tokens,
        recomputed_tokens=request.recomputed_tokens,
    )


def cache_stats(counts: Counter[str], store: ChunkStore, page_bytes: int) -> dict[str, float]:
    hits, near = counts["cache_hits"], counts["approximate_hits"]
    lookups = max(1, hits + near + counts["cache_misses"])
    return {
        "hot_chunks": len(store.in_memory),
        "hot_memory_mb": (int((store.pool.chunks > 0).sum()) * page_bytes + store.host.arena.used) / 1e6,
        "host_chunks": len(store.host),
        "host_bytes": store.host.arena.used,
        "disk_chunks": len(store.disk.catalogue) if store.disk else 0,
        "disk_bytes": store.disk.folder.ledger()[0] if store.disk else 0,
        "evictions": store.evictions,
        "hit_rate": (hits + near) / lookups,
        "exact_hit_rate": hits / lookups,
        **{name: counts[name] for name in _COUNTS},
    }


def paged_stats(counts: Counter[str], store: ChunkStore) -> dict[str, float]:
    pool = store.pool
    used = pool.size - pool.free
    return {
        "num_blocks": pool.size,
        "used_blocks": used,
        "free_blocks": pool.free,
        "active_blocks": used - pool.idle,
        "block_utilization": used / pool.size,
        "block_size": store.page_size,
        **{name: counts[name] for name in ("preemptions", "overflow_tokens", "out_of_memory_retries", "graph_steps")},
    }
