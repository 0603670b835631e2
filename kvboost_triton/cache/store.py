"""The cache: which chunks are in which pages, and their way down through the tiers."""

from __future__ import annotations

import dataclasses
import math
import time
from array import array
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from kvboost_triton import device as devices
from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk, Provenance, after_moved_root, common_length, prefix_hash, snapshot_tokens
from kvboost_triton.cache.eviction import EvictionOrder
from kvboost_triton.cache.frames import Frames
from kvboost_triton.cache.host import HostTier
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.cache.pages import PageAllocator
from kvboost_triton.cache.tier import Carrier, OpenTiers, Tier
from kvboost_triton.options import EngineOptions

ABSENT = -1
NO_LIMIT = 1 << 31
SNAPSHOT_SHARE = 0.25  # of the pool. A larger snapshot would push most text out of it


class Prefix(NamedTuple):
    """The longest start of a prompt that is cached."""

    length: int
    chunks: list[Chunk]
    pages: Tokens  # ABSENT where a chunk is in a lower tier. The last may hold other text after the prefix's end.


@dataclass(eq=False)
class PublishCursor:
    """How far a sequence has got in publishing its positions [start, limit)."""

    root: bytes
    provenance: Provenance = Provenance.EXACT
    start: int = 0
    limit: int = NO_LIMIT
    published: int = 0
    tip: Chunk | None = None  # the last whole chunk published
    long_rope: bool = False
    quantised_until: int = 0  # positions below this may have been through quantisation
    norms: array[float] = field(default_factory=lambda: array("f"))  # of the keys at each position; 0 if not known


class ChunkStore:
    """Keeps a chunk in the index while the pool or any tier has a copy of it, and of its ancestors.

    In the pool, a chunk shares the pages of the request that computed it. That request may go on writing
    after the end of a short chunk; anyone else copies such a page first. So a cached slot never changes.
    """

    def __init__(
        self,
        pages: int,
        options: EngineOptions,
        carrier: Carrier,
        open_tiers: OpenTiers | None = None,
        frames: Frames | None = None,
    ) -> None:
        self.index = ChunkIndex(options.chunk_size)
        self.carrier = carrier
        self.chunk_size = options.chunk_size
        self.page_size = options.block_size
        self.in_memory: set[Chunk] = set()
        self.evictions = 0  # from the pool
        self._order = EvictionOrder(options.recency_window_chunks)
        self._max_chunks = math.inf if options.max_chunks is None else options.max_chunks
        self.quantises = carrier.layout.bits < 16
        self._is_host_memory = not devices.has_own_memory(carrier.device)  # so what is idle takes of the host's budget
        self.resize(pages, frames)
        self.host = HostTier(options.host_bytes, options, carrier, self._lost)
        self.storage_tiers = open_tiers(self.index, self._lost) if open_tiers else []
        # A tier would hold only this rank's heads.
        self.tiers: list[Tier] = [] if options.tensor_parallel else [self.host, *self.storage_tiers]

    @property
    def busy(self) -> bool:
        """Whether a storage tier has work left for `poll`."""
        return any(tier.busy for tier in self.storage_tiers)

    def needs_storage(self, chunk: Chunk) -> bool:
        """Whether a chunk would have to be read from a storage tier."""
        return not chunk.resident and chunk not in self.host

    def is_only_in(self, chunk: Chunk, tiers: Collection[str]) -> bool:
        """Whether all of a chunk's KV is to be had nowhere, but perhaps in the storage tiers of these names."""
        others = (tier for tier in self.tiers if tier.name not in tiers)
        return not chunk.resident and not any(chunk in tier for tier in others)

    def quantised_tokens(self, chunk: Chunk) -> int:
        """How many of a chunk's first tokens would come from a quantised copy."""
        if chunk.resident:
            return chunk.quantised_tokens
        return len(chunk.tokens) if self.quantises and not chunk.is_snapshot else 0

    def match(self, root: bytes, tokens: Tokens) -> Prefix:
        chunks, length = self.index.match(root, tokens)
        pages = array("i")
        for chunk in chunks:
            pages += chunk.pages or array("i", [ABSENT]) * -(-len(chunk.tokens) // self.page_size)
        return Prefix(length, chunks, pages[: -(-length // self.page_size)])

    def touch(self, chunks: Sequence[Chunk], superseded: bool = False) -> None:
        for chunk in chunks:
            chunk.uses = chunk.uses + 1
            chunk.is_superseded = superseded
            if chunk.pages:
                self._order.use(chunk)
        for tier in self.tiers:
            tier.touch(chunks)

    def publish(
        self, cursor: PublishCursor, tokens: Tokens, pages: Sequence[int], stop: int, first_page: int = 0
    ) -> None:
        """Cache the cursor's part of `tokens[:stop]`, whose KV is in `pages`. Those begin at `first_page`."""
        stop = min(stop, cursor.limit)
        if stop <= cursor.published:
            return
        tip = cursor.tip
        if tip is None or tip not in self.index:
            tip = self.index.top(
                after_moved_root(cursor.root) if cursor.provenance == Provenance.MOVED else cursor.root, cursor.root
            )
        for start in range(cursor.start + tip.depth + len(tip.tokens), stop, self.chunk_size):
            piece = tokens[start : min(start + self.chunk_size, stop)]
            first = start // self.page_size
            end = -(-(start + len(piece)) // self.page_size)
            chunk = self._insert(cursor, tip, piece, start, array("i", pages[first - first_page : end - first_page]))
            if len(piece) == self.chunk_size:
                tip = chunk
        cursor.tip = tip if tip.parent else None
        cursor.published = stop

    def publish_snapshot(self, cursor: PublishCursor, text: Tokens, slot: int) -> None:
        """Cache the state after a published text. It takes pages if there is room, and else goes to the tiers."""
        whole = len(text) // self.chunk_size
        count = -(-self.carrier.layout.state_rows // self.page_size)
        chunks, length = self.index.match(cursor.root, text)
        if length < len(text):
            return
        parent = chunks[whole - 1] if whole else self.index.top(cursor.root, cursor.root)
        tokens = snapshot_tokens(text[parent.stop :])
        known = self.index.chunks.get(name := prefix_hash(parent.prefix_hash, tokens))
        if known and (known.provenance < cursor.provenance or (known.provenance == cursor.provenance and known.pages)):
            return
        fits = count <= min(self.pages.available, SNAPSHOT_SHARE * self.pages.size)
        pages = self.allocate(count if fits else 0, chunks)
        try:
            if pages:
                self.carrier.copy_state(slot, pages, to_pages=True)
            if known and known in self.index and known.provenance > cursor.provenance:
                self._remove(known, erase=True)
                self._commit()
            if chunks[-1] not in self.index:  # it has gone to make room
                return
            if (snapshot := self.index.chunks.get(name)) is None:
                snapshot = Chunk(name, tokens, parent.stop, root=cursor.root, provenance=cursor.provenance)
                snapshot.used_ns = (
                    chunks[-1].used_ns - 1000 * len(chunks[-1].tokens) if chunks[-1].used_ns else time.time_ns()
                )
                self.index.link(snapshot, parent)
            if pages:
                self._enter_pool(snapshot, dataclasses.replace(cursor, quantised_until=0), array("i", pages))
            else:
                self._pass_down(snapshot, slot)
        finally:
            self.pages.release(pages)

    def _pass_down(self, snapshot: Chunk, slot: int) -> None:
        """Offer the tiers a snapshot straight from its slot."""
        snapshot.state_slot = slot
        self.in_memory.add(snapshot)
        try:
            for tier in self.storage_tiers:
                tier.published(snapshot)
            self._offer(snapshot, self.tiers)
            self._commit()
        finally:
            snapshot.state_slot = None
            self._lost(snapshot)

    def allocate(self, count: int, wanted: Collection[Chunk] = ()) -> list[int]:
        """Give pages to a request, which has made sure that so many are available. The host keeps the `wanted`."""
        self.host.wanted = wanted
        self._evict_while(lambda: self.pages.free < count)
        self.host.wanted = ()
        return self.pages.allocate(count)

    def take_window_pages(self, pages: Sequence[int], wanted: Collection[Chunk] = ()) -> None:
        """Give a request frames for its own pages. It has made sure that so many are available."""
        assert self.frames
        self.host.wanted = wanted
        self._evict_frames(len(pages) - self.frames.free, self.tiers)
        self.host.wanted = ()
        self.frames.hold(pages)

    def release_window_page(self, page: int, keep: bool) -> None:
        assert self.frames
        self.frames.release(page, keep)
        if not self.pages.chunks[page]:
            self.frames.drop([page])

    def bytes_of(self, pages: int, frames: int) -> int:
        if self.frames:
            return pages * self.frames.split.page_bytes + frames * self.frames.split.window_page_bytes
        return pages * self.page_size * self.carrier.layout.row_bytes

    def trim(self) -> None:
        """Evict down to the budgets. Where the pool is host memory too, packing its idle pages is tried first."""
        arena = self.host.arena
        frames = self.frames

        def over() -> bool:
            idle = self.bytes_of(self.pages.idle, frames.idle if frames else 0) if self._is_host_memory else 0
            return idle + arena.used > arena.capacity

        while frames and frames.passed and over():
            self._evict_frames(1, self.tiers if self.quantises else self.tiers[1:])
        self._evict_while(lambda: self.quantises and self.pages.idle > 0 and over())
        while (too_many := len(self.in_memory) > self._max_chunks) or over():
            if len(self.host):
                self.host.evict()
            elif too_many or self.pages.idle:
                self._leave_pool(self._victim(), self.tiers[1:])
            else:
                self._evict_frames(1, self.tiers[1:])
            if frames:  # which are freed only now
                self._commit()
        self._commit()

    def demote(self, root: bytes | None = None) -> None:
        """Move what is under one root hash, or everything, out of the pool."""
        for chunk in self._family(root):
            if chunk.pages:
                self._leave_pool(chunk, self.tiers)
        self._commit()

    def clear(self, root: bytes | None = None) -> None:
        """Forget what is under one root hash, or everything, in every tier but a shared server."""
        for chunk in self._family(root):
            self._remove(chunk, erase=True)
        self._commit()

    def reset(self) -> list[Future[None]]:
        """Forget everything, and zero the count of evictions. Returns what tells when the tiers have erased theirs."""
        self.clear()
        self.evictions = 0
        return [tier.erase_all() for tier in self.storage_tiers]

    def resize(self, pages: int, frames: Frames | None = None) -> None:
        """Start again on a new pool. No chunk may be in the old one."""
        self.pages = PageAllocator(frames.split.pages if frames else pages)
        self.frames = frames
        self.blocks = pages  # its size, in pages for all layers
        self._chunks_in: dict[int, list[Chunk]] = {}  # by page, where there are frames
        self._vacated: list[int] = []  # pages whose frames are to be freed, once the tiers have copied them

    def close(self) -> None:
        self.host.arena.close()
        for tier in self.storage_tiers:
            tier.close()

    def _family(self, root: bytes | None) -> list[Chunk]:
        return self.index.family([tree for tree in self.index.roots.values() if root in (None, tree.root)])

    def _insert(self, cursor: PublishCursor, parent: Chunk, piece: Tokens, start: int, pages: Tokens) -> Chunk:
        outgrown = None
        for sibling in parent.neighbours(piece):
            shared = common_length(sibling.tokens, piece)
            if shared == len(piece):
                is_same = shared == len(sibling.tokens) and cursor.provenance != Provenance.MOVED
                if is_same and sibling.hollow and cursor.provenance <= sibling.provenance and self._is_whole(pages):
                    self._release(sibling)
                if is_same and not sibling.pages:
                    self._enter_pool(sibling, cursor, pages)
                    if cursor.provenance > sibling.provenance:  # the tiers' copies are better than this one
                        sibling.quantised_tokens = len(piece)
                return sibling
            if shared == len(sibling.tokens):
                outgrown = sibling
        chunk = Chunk(
            prefix_hash(parent.prefix_hash, piece), piece, start, root=cursor.root, provenance=cursor.provenance
        )
        norms = list(filter(None, cursor.norms[start : chunk.stop]))
        chunk.key_norm = sum(norms) / max(len(norms), 1)
        chunk.uses = outgrown.uses if outgrown else 1
        chunk.used_ns = parent.used_ns - 1000 * len(parent.tokens) if parent.used_ns else time.time_ns()
        self.index.link(chunk, parent)
        self._enter_pool(chunk, cursor, pages)
        if outgrown:
            self._remove(outgrown, erase=True)
        return chunk

    def _enter_pool(self, chunk: Chunk, cursor: PublishCursor, pages: Tokens) -> None:
        assert pages
        chunk.pages = pages
        chunk.long_rope = cursor.long_rope
        chunk.quantised_tokens = min(max(cursor.quantised_until - chunk.start, 0), len(chunk.tokens))
        self.pages.hold_for_chunk(pages)
        chunk.hollow = not self._is_whole(pages)
        for page in pages if self.frames else ():
            self._chunks_in.setdefault(page, []).append(chunk)
        self._order.use(chunk)
        self.in_memory.add(chunk)
        for tier in self.storage_tiers:
            tier.published(chunk)

    def _is_whole(self, pages: Tokens) -> bool:
        return not self.frames or all(self.frames.of[page] >= 0 for page in pages)

    def _victim(self) -> Chunk:
        return self._order.victim(lambda chunk: self.pages.unused(chunk.pages) > 0)

    def _evict_while(self, needed: Callable[[], bool]) -> None:
        while needed():
            self._leave_pool(self._victim(), self.tiers)
        self._commit()

    def _evict_frames(self, count: int, tiers: Sequence[Tier]) -> None:
        """Free so many idle frames, or more. Their chunks become hollow, once the tiers have been offered them."""
        assert self.frames
        if not (victims := self.frames.victims(count)):
            return
        for chunk in dict.fromkeys(chunk for page in victims for chunk in self._chunks_in.get(page, ())):
            if chunk.resident:
                self._offer(chunk, tiers)
                chunk.hollow = bool(chunk.pages)
            victims += (page for page in chunk.pages if len(self._chunks_in[page]) == 1)  # they are of no more use
        self._commit()
        self.frames.drop(victims)

    def _leave_pool(self, chunk: Chunk, tiers: Sequence[Tier]) -> None:
        self._offer(chunk, tiers)
        self._release(chunk)
        self.evictions += 1
        self._lost(chunk)

    def _offer(self, chunk: Chunk, tiers: Sequence[Tier]) -> None:
        # A dequantised chunk could only be kept whole, which is not worth it while a packed copy exists.
        if not (chunk.quantised_tokens == len(chunk.tokens) and any(chunk in tier for tier in self.tiers)):
            for tier in tiers:
                if chunk.resident:  # making room in a tier can take an ancestor, and so the chunk itself
                    tier.put(chunk)

    def _commit(self) -> None:
        for tier in self.tiers:
            tier.commit()
        if self.frames and self._vacated:
            self.frames.drop(page for page in self._vacated if page not in self._chunks_in)
            self._vacated.clear()

    def _release(self, chunk: Chunk) -> None:
        chunk.state_slot = None
        if chunk.pages:
            self._order.forget(chunk)
            self.pages.release_for_chunk(chunk.pages)
            for page in chunk.pages if self.frames else ():
                self._chunks_in[page].remove(chunk)
                if not self._chunks_in[page]:
                    del self._chunks_in[page]
                    self._vacated.append(page)
            chunk.pages = array("i")
            chunk.hollow = False

    def _lost(self, chunk: Chunk) -> None:
        """Take a chunk out of the index if the copy that has just gone was its last."""
        if chunk in self.index and not chunk.pages and chunk not in self.host:
            self.in_memory.discard(chunk)
            if not any(chunk in tier for tier in self.tiers):
                for member in self.index.family([chunk]):
                    self._remove(member, erase=False)

    def _remove(self, leaf: Chunk, *, erase: bool) -> None:
        self._release(leaf)
        for tier in self.tiers:
            tier.drop(leaf, erase=erase)
        self.in_memory.discard(leaf)
        self.index.unlink(leaf)
