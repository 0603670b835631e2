"""What `cache_stats` and `paged_stats` report."""

from __future__ import annotations

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.model.step import Step, StepResult
from kvboost_triton.results import Origin
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.reuse.sequence import SequenceState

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


def _mostly(found: NDArray[np.bool_], chunk_size: int) -> int:
    """Count the chunks in which most tokens are marked."""
    starts = np.arange(0, len(found), chunk_size)
    missed = np.flatnonzero(~found)  # few, in a long prompt whose first token has to come soon
    misses = np.diff(missed.searchsorted(starts), append=len(missed))
    return int((2 * misses < np.diff(starts, append=len(found))).sum())


def count_prompt(counts: Counter[str], sequence: SequenceState, chunk_size: int) -> None:
    """Enter a prompt that has been read. A chunk of it is a hit if most of that chunk was found."""
    if sequence.uses_cache:
        origins = sequence.prompt_origins
        chunks = -(-sequence.prompt_length // chunk_size)
        exact = _mostly(origins == Origin.PREFIX.value, chunk_size)
        found = _mostly(origins != Origin.NEW.value, chunk_size)
        counts.update(cache_hits=exact, approximate_hits=found - exact, cache_misses=chunks - found)
    counts.update(
        prompt_tokens=sequence.prompt_length,
        cached_tokens=sequence.cached_tokens,
        recomputed_tokens=sequence.recomputed_tokens,
    )


def count_step(counts: Counter[str], step: Step, result: StepResult) -> None:
    counts["computed_tokens"] += len(result.norms)
    counts["overflow_tokens"] += sum(len(rows.tokens) for rows in step.parts if rows.overflow)
    if step.probe:
        counts["probed_tokens"] += len(result.norms)
    if result.replayed:
        counts["graph_steps"] += 1


def cache_stats(cache: CacheManager) -> dict[str, float]:
    counts = cache.counts
    store = cache.store
    cached = store.pages.chunks > 0
    in_pool = store.bytes_of(
        int(cached.sum()), int((store.window_pages.table[cached] >= 0).sum()) if store.window_pages else 0
    )
    hits = counts["cache_hits"]
    near = counts["approximate_hits"]
    lookups = max(1, hits + near + counts["cache_misses"])
    return {
        "hot_chunks": len(store.in_memory),
        "hot_memory_mb": (in_pool + store.host.arena.used) / 1e6,
        "host_chunks": len(store.host),
        "host_bytes": store.host.arena.used,
        "disk_chunks": 0,
        "disk_bytes": 0,
        "evictions": store.evictions,
        "hit_rate": (hits + near) / lookups,
        "exact_hit_rate": hits / lookups,
        **{name: counts[name] for name in _COUNTS},
    }


def paged_stats(cache: CacheManager) -> dict[str, float]:
    counts = cache.counts
    store = cache.store
    pages = cache.store.pages
    frames = cache.store.window_pages

    def blocks(spare_pages: int, spare_window_pages: int) -> int:
        """All but these, as pages for all layers."""
        held = store.bytes_of(
            pages.size - spare_pages, frames.layout.window_pages - spare_window_pages if frames else 0
        )
        return -(-held // store.bytes_of(1, 1))

    used = blocks(pages.free, frames.free if frames else 0)
    return {
        "num_blocks": store.blocks,
        "used_blocks": used,
        "free_blocks": store.blocks - used,
        "active_blocks": blocks(pages.available, frames.available if frames else 0),
        "block_utilization": used / store.blocks,
        "block_size": store.page_size,
        **{name: counts[name] for name in ("preemptions", "overflow_tokens", "out_of_memory_retries", "graph_steps")},
    }
