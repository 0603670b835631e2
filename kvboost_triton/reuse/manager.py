"""Gives requests their pages, filled from the cache where it can, and takes them back."""

from __future__ import annotations

import contextlib
import uuid
from array import array
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import torch

from kvboost_triton import device as devices
from kvboost_triton.cache.chunk import Chunk, Provenance, root_hash
from kvboost_triton.cache.pages import PagePool
from kvboost_triton.cache.store import ABSENT, Chain, ChunkStore, Prefix
from kvboost_triton.cache.windows import MIN_SPAN
from kvboost_triton.kv.overflow import Overflow
from kvboost_triton.kv.transfer import Transfer
from kvboost_triton.layers.lora import Adapter
from kvboost_triton.loading.identity import identify
from kvboost_triton.model.runner import Runner
from kvboost_triton.options import EngineOptions
from kvboost_triton.results import Origin
from kvboost_triton.reuse import overflow as spilling
from kvboost_triton.reuse.fetch import CacheChanged, Fetcher, Piece
from kvboost_triton.reuse.spans import SpanFinder
from kvboost_triton.runtime.request import Placement, Request


class Memory:
    def __init__(self, model: Runner, options: EngineOptions, ends_clause: Callable[[int], bool]) -> None:
        self._model, pages = model, model.pool.size
        lasting = options.disk_cache_dir or options.remote_cache_url
        self._identity = identity = identify(model, options.chunk_size) if lasting else None
        transfer = Transfer(model.pool)
        self.store = ChunkStore(PagePool(pages), options, transfer, identity)
        self._edition: list[str] = []  # set once the weights have changed
        self.counts: Counter[str] = Counter()
        self._fetcher = Fetcher(model, self.store, transfer, self.counts)
        self._spans = SpanFinder(options, self.store.index.windows, ends_clause, model.spec.free_rows)

    @property
    def pool(self) -> PagePool:
        return self.store.pool

    def root(self, salt: str | None, long_rope: bool, adapter: Adapter | None = None) -> bytes:
        # The weights need no part in this: memory belongs to one model, and each file names its own.
        return root_hash(
            str(self._model.spec.dtype), long_rope, salt, *self._edition, *[{"lora": adapter.digest}] if adapter else ()
        )

    def start_afresh(self) -> None:
        """The weights have changed. From now on no earlier text is found, and no other engine finds ours."""
        self._edition = [uuid.uuid4().hex]

    def look_up(self, request: Request) -> tuple[Placement, Prefix]:
        """What is cached for a request. Nothing is taken until it is placed."""
        if self.store.disk and request.uses_cache:
            self.store.disk.refresh()
        long_rope = self._model.spec.uses_long_rope(len(request.tokens))
        root = self.root(request.options.cache_salt, long_rope, request.adapter)
        if self.store.remote and request.uses_cache and not request.looked_up:
            self.store.remote.discover(root, request.tokens, request.takes_moved and self._model.spec.moves_keys)
            request.looked_up = True
        prefix = self.store.match(root, request.reusable if request.uses_cache else request.tokens[:0])
        if request.stays_exact:
            inexact = (chunk for chunk in prefix.chunks if chunk.provenance or self._fetcher.lossy(chunk))
            if first := next(inexact, None):
                prefix = self.store.match(root, request.tokens[: first.start])
        return Placement(root, long_rope), prefix

    def place(
        self, request: Request, place: Placement, prefix: Prefix, spare: int, waiting: Iterable[Request] = ()
    ) -> bool:
        """Take pages for the request's tokens and fill them, if that leaves `spare` pages available.

        If it raises, the request holds nothing.
        """
        size, own, borrowed = self._model.pool.page_size, self._pages_for(len(request.tokens)), 0
        if own > self.pool.size:
            own, borrowed = spilling.resident_pages(self.store), spilling.borrowed_pages(self.store)
            place.overflow = Overflow(self._model.pool, own * size)
            prefix = prefix if borrowed else Prefix(0, [], array("i"))
        table = np.full(own + borrowed, ABSENT, dtype=np.int32)
        whole = min(prefix.length // size, own)
        table[:whole] = prefix.pages[:whole]
        shared = array("i", table[table != ABSENT].tobytes())
        if self.pool.available - self.pool.unused(shared) < len(table) - len(shared) + spare:
            return False
        self.pool.hold(shared)
        try:
            self._fill(request, place, prefix, table, own, waiting)
        except BaseException:
            self.pool.release(table[table != ABSENT].tolist())
            raise
        self.pool.release(table[own:].tolist())
        return True

    def _fill(
        self,
        request: Request,
        place: Placement,
        prefix: Prefix,
        table: np.ndarray,
        own: int,
        waiting: Iterable[Request],
    ) -> None:
        """Complete the page table, and bring in the prefix and the moved spans."""
        size, length = self._model.pool.page_size, prefix.length
        unshared = (chunk for chunk in prefix.chunks if not chunk.pages or chunk.start >= own * size)
        pieces = [Piece(chunk, chunk.start, 0, min(chunk.stop, length) - chunk.start) for chunk in unshared]
        absent = [piece for piece in pieces if piece.origin < own * size]
        beyond = [piece for piece in pieces if piece.origin >= own * size]
        lossy = {chunk: chunk.lossy for chunk in prefix.chunks if chunk.lossy}
        self.store.touch(prefix.chunks)
        self._allocate(request, place, prefix, table, waiting)
        place.pages = array("i", table[:own].tobytes())

        # Copy on write. Making room may have evicted the source, but nothing has been written over it yet.
        whole, rest = divmod(length, size)
        if rest and whole < own and prefix.pages[whole] not in (ABSENT, place.pages[whole]):
            self._model.copy(
                *(pages[whole] * size + np.arange(rest, dtype=np.int32) for pages in (prefix.pages, place.pages))
            )
        lossy |= {piece.chunk: self._fetcher.lossy(piece.chunk) for piece in absent + beyond}
        moved = [Piece(*piece) for span in place.spans for piece in span.pieces()]
        self._fetcher.fetch(absent + moved, place.pages, place.long_rope)
        if beyond:
            spilling.fill(place, beyond, table[own:].tolist(), self._fetcher, size)

        chain = Chain(place.root, published=0 if absent else length, long_rope=place.long_rope, norms=place.norms)
        if not absent and not beyond and length >= self.store.chunk_size:
            chain.tip = prefix.chunks[length // self.store.chunk_size - 1]
        chain.lossy = max((min(chunk.start + count, length) for chunk, count in lossy.items() if count), default=0)
        chain.provenance = max([Provenance(chain.lossy > 0), *(chunk.provenance for chunk in prefix.chunks)])
        chain.limit = place.spans[0].start if place.spans else own * size if place.overflow else Chain.limit
        if chain.provenance and request.stays_exact:  # making room has packed some of the prefix
            raise CacheChanged
        place.chains, place.computed = [chain], length
        request.exact &= chain.provenance == Provenance.EXACT
        place.origins = np.zeros(len(request.tokens), dtype=np.uint8)
        place.origins[:length] = Origin.PREFIX
        for span in place.spans:
            place.origins[span.start : span.stop] = Origin.MOVED
        if not place.spans:
            request.note_origins(place.origins)
        self.publish(request, place)  # what came from a lower tier is back in the pool, for others to share

    def _allocate(
        self, request: Request, place: Placement, prefix: Prefix, table: np.ndarray, waiting: Iterable[Request]
    ) -> None:
        """Fill the table's gaps and find the moved spans, whose sources eviction spares if it can."""

        def sources() -> list[Chunk]:
            if self._model.spec.moves_keys and not place.overflow:
                place.spans = self._spans.find(request, place, prefix.length, waiting)
            return list({chunk: None for span in place.spans for chunk, *_ in span.pieces()})

        chunks, gaps, evictions = sources(), table == ABSENT, self.store.evictions
        self.store.touch(chunks)
        held = list({page for chunk in chunks for page in chunk.pages})
        if self.pool.available - self.pool.unused(held) < gaps.sum():
            held = []
        self.pool.hold(held)
        table[gaps] = self.store.allocate(int(gaps.sum()), wanted={*prefix.chunks, *chunks})
        self.pool.release(held)
        if chunks and self.store.evictions > evictions:
            sources()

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
                too_short = start + MIN_SPAN - 1  # to be found
                chain = Chain(
                    place.root, Provenance.MOVED, start, limit, too_short, None, place.long_rope, 0, place.norms
                )
                place.chains.append(chain)

    def grow(self, request: Request, place: Placement, ahead: int = 0) -> bool:
        """Make room for the request's latest token and so many more, if there is any."""
        needed = self._pages_for(len(request.tokens) + ahead) - len(place.pages)
        if needed > 0 and not place.overflow:
            if self.pool.available < needed:
                return False
            place.pages.extend(self.store.allocate(needed))
        return True

    def publish(self, request: Request, place: Placement) -> None:
        """Offer all that the request has computed in its pages to other requests."""
        if request.uses_cache:
            for chain in place.chains:
                self.store.publish(chain, request.tokens, place.pages, place.computed)

    def release(self, request: Request, place: Placement, *, publish: bool = False) -> None:
        if publish:
            self.publish(request, place)
        self.pool.release(place.pages)
        del place.pages[:]
        if publish and request.uses_cache and place.overflow:
            with contextlib.suppress(torch.OutOfMemoryError):  # what is not cached is only a miss
                spilling.publish(request, place, self.store)
        place.overflow = None
        if request.finish_reason and (place.origins == Origin.MOVED.value).any():
            self._spans.revisits.record(place.root, request.tokens, place.history)

    def shrink(self, pages: int) -> None:
        """Move all cached text down a tier, and start again with a smaller pool. No request may be running."""
        self.store.demote()
        self._model.resize(0)
        devices.release_cached(self._model.spec.device)
        while True:
            try:
                self._model.resize(pages)
                break
            except torch.OutOfMemoryError:
                if not (pages := pages // 2):
                    raise
        self.store.pool = PagePool(pages)

    def roots(self, salt: str) -> list[bytes]:
        return [self.root(salt, long_rope) for long_rope in (False, True)]

    def forget(self, salt: str) -> None:
        for root in self.roots(salt):
            self.store.clear(root)

    def pack(self, salt: str) -> None:
        """Put a salt's text through quantisation, if there is any."""
        for root in self.roots(salt) if self.store.packs else ():
            self.store.demote(root)

    def reset(self) -> None:
        self.store.clear()
        if self._identity and self._identity != identify(self._model, self.store.chunk_size):
            self.start_afresh()
        self.store.evictions = 0
        self._spans.revisits.clear()
        self.counts.clear()

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._model.pool.page_size)
