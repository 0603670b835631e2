"""Gives requests their pages, filled from the cache where it can, and takes them back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from kvboost_triton import device as devices
from kvboost_triton.cache.chunk import Provenance, root_hash
from kvboost_triton.cache.pool import PagePool
from kvboost_triton.cache.store import Chain, ChunkStore, Prefix
from kvboost_triton.cache.windows import MIN_SPAN, Span
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.options import EngineOptions
from kvboost_triton.results import Origin
from kvboost_triton.runtime.moving import Mover
from kvboost_triton.runtime.request import Placement, Request

DEFAULT_CACHE_BYTES = 2 << 30
POOL_SHARE = 0.5  # of the memory that the weights and a step's activations leave
_TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "recomputed_tokens", "probed_tokens", "computed_tokens")


def default_pages(model: PagedModel, options: EngineOptions) -> int:
    config = model.config
    widest = 8 * config.hidden_size + 3 * getattr(config, "intermediate_size", 4 * config.hidden_size)
    activations = (options.prefill_chunk_size or 8192) * widest * 4 + options.max_batch_size * model.vocab_size * 32
    free = devices.free_bytes(model.device)
    room = int(max(free - activations, free / 4) * POOL_SHARE) // model.page_bytes
    if room < 1:
        raise ValueError(f"the model leaves no room for a cache on {model.device}: {free} bytes are free")
    cache = (options.max_cache_bytes or DEFAULT_CACHE_BYTES) // model.page_bytes
    return min(room, cache + options.max_batch_size * -(-model.context_length // model.page_size))


class Memory:
    def __init__(self, model: PagedModel, options: EngineOptions, ends_clause: Callable[[int], bool]) -> None:
        self._model, self._options = model, options
        pages = options.num_blocks or default_pages(model, options)
        free = devices.free_bytes(model.device)
        if pages * model.page_bytes > free or pages * model.page_size >= 1 << 31:
            most = min(free // model.page_bytes, ((1 << 31) - 1) // model.page_size)
            raise ValueError(f"num_blocks={pages} does not fit on {model.device}: there is room for {most} at most")
        model.allocate(pages)
        budget = options.max_cache_bytes
        if budget is None:
            budget = DEFAULT_CACHE_BYTES if model.device.type == "cpu" else pages * model.page_bytes
        self.pool = PagePool(pages)
        self.store = ChunkStore(self.pool, options, budget // model.page_bytes)
        self._mover = Mover(model, options, self.store, ends_clause)
        self.counts: Counter[str] = Counter()

    def root(self, salt: str | None, long_rope: bool) -> bytes:
        # The pool belongs to one model and dies with it, so the weights need no part in this.
        return root_hash(str(self._model.dtype), long_rope, salt)

    def look_up(self, request: Request) -> tuple[Placement, Prefix]:
        """What is cached for a request. Nothing changes until it is placed."""
        long_rope = self._model.uses_long_rope(len(request.tokens))
        root = self.root(request.options.cache_salt, long_rope)
        prefix = self.store.match(root, request.reusable if request.uses_cache else request.tokens[:0])
        return Placement(root, long_rope), prefix

    def place(self, request: Request, place: Placement, prefix: Prefix, spare: int) -> bool:
        """Take pages for all of the request's tokens, if that leaves `spare` pages available."""
        whole, rest = divmod(prefix.length, self._model.page_size)
        shared, needed = prefix.pages[:whole], self._pages_for(len(request.tokens)) - whole
        if self.pool.available - self.pool.unused(shared) < needed + spare:
            return False
        self.store.touch(prefix.chunks)
        self.pool.hold(shared)
        place.pages += shared
        place.spans = self._allocate_beside_spans(request, place, prefix.length, needed)
        # Copy on write. Making room may have evicted the source, but nothing has been written over it yet.
        if rest and prefix.pages[whole] != place.pages[whole]:
            self._model.copy_page(prefix.pages[whole], place.pages[whole], rest)
        place.computed = prefix.length
        place.chains = [Chain(place.root, published=prefix.length)]
        place.origins = np.zeros(len(request.tokens), dtype=np.uint8)
        place.origins[: prefix.length] = Origin.PREFIX
        if place.spans:
            place.chains[0].limit = place.spans[0].start
            self._mover.move(place)
        else:
            request.note_origins(place.origins)
        return True

    def _allocate_beside_spans(self, request: Request, place: Placement, cached: int, count: int) -> list[Span]:
        """Give a request more pages, and return its moved spans, whose sources the eviction has spared."""
        spans = self._mover.find(request, place.root, cached)
        chunks = list({chunk: None for span in spans for chunk, *_ in span.pieces()})
        self.store.touch(chunks)
        sources = list({page for chunk in chunks for page in chunk.pages})
        if self.pool.available - self.pool.unused(sources) < count:
            sources = []
        evictions = self.store.evictions
        self.pool.hold(sources)
        place.pages.extend(self.store.allocate(count))
        self.pool.release(sources)
        return self._mover.find(request, place.root, cached) if spans and self.store.evictions > evictions else spans

    def settle(self, request: Request, place: Placement) -> None:
        """Once the repairs are chosen, fix what is left to compute, and what of it will be published."""
        request.note_origins(place.origins)
        kept = place.origins == Origin.MOVED
        place.spans, place.chains[0].limit = [], int(kept.argmax()) if kept.any() else Chain.limit
        if not kept.any():
            return
        request.exact = False
        place.todo = place.computed + np.flatnonzero(~kept[place.computed :]).astype(np.int32)
        place.computed = int(place.todo[0])
        edges = np.flatnonzero(np.diff(place.origins == Origin.NEW, prepend=False)).tolist()
        for start, limit in zip(edges[::2], [*edges[1::2], Chain.limit], strict=True):  # the last token is always new
            if start > place.chains[0].limit and limit - start >= MIN_SPAN:
                place.chains.append(Chain(place.root, Provenance.MOVED, start, limit, published=start + MIN_SPAN - 1))

    def grow(self, request: Request, place: Placement) -> bool:
        """Make room for the request's latest token, if there is any."""
        if needed := self._pages_for(len(request.tokens)) - len(place.pages):
            if self.pool.available < needed:
                return False
            place.pages.extend(self.store.allocate(needed))
        return True

    def publish(self, request: Request, place: Placement) -> None:
        """Offer all that the request has computed to other requests."""
        if request.uses_cache:
            for chain in place.chains:
                self.store.publish(chain, request.tokens, place.pages, place.computed)

    def release(self, request: Request, place: Placement) -> None:
        self.pool.release(place.pages)
        del place.pages[:]
        if request.finish_reason and (place.origins == Origin.MOVED).any():
            self._mover.revisits.record(place.root, request.tokens)

    def count(self, request: Request) -> None:
        """Enter a request whose prompt has been read in the statistics."""
        if request.uses_cache:
            # A chunk of the prompt is a hit if most of it was found.
            starts = np.arange(0, request.prompt_length, self._options.chunk_size)
            exact, found = (
                int((np.add.reduceat(np.where(mask, 1, -1), starts) > 0).sum())
                for mask in (request.origins == Origin.PREFIX, request.origins != Origin.NEW)
            )
            self.counts.update(cache_hits=exact, approximate_hits=found - exact, cache_misses=len(starts) - found)
        self.counts.update(
            prompt_tokens=request.prompt_length,
            cached_tokens=request.cached_tokens,
            recomputed_tokens=request.recomputed_tokens,
        )

    def forget(self, salt: str) -> None:
        for long_rope in False, True:
            self.store.clear(self.root(salt, long_rope))

    def reset(self) -> None:
        self.store.clear()
        self.store.evictions = 0
        self._mover.revisits.clear()
        self.counts.clear()

    def cache_stats(self) -> dict[str, float]:
        hits, near, misses = (self.counts[name] for name in ("cache_hits", "approximate_hits", "cache_misses"))
        lookups = max(1, hits + near + misses)
        return {
            "hot_chunks": len(self.store.chunks),
            "hot_memory_mb": int((self.pool.chunks > 0).sum()) * self._model.page_bytes / 1e6,
            "cache_hits": hits,
            "approximate_hits": near,
            "cache_misses": misses,
            "evictions": self.store.evictions,
            "hit_rate": (hits + near) / lookups,
            "exact_hit_rate": hits / lookups,
            **{name: self.counts[name] for name in _TOKEN_COUNTS},
        }

    def paged_stats(self) -> dict[str, float]:
        used = self.pool.size - self.pool.free
        return {
            "num_blocks": self.pool.size,
            "used_blocks": used,
            "free_blocks": self.pool.free,
            "active_blocks": used - self.pool.idle,
            "block_utilization": used / self.pool.size,
            "block_size": self._model.page_size,
            "preemptions": self.counts["preemptions"],
        }

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._model.page_size)
