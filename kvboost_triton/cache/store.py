"""The cache: which text has its KV in which pages."""

from __future__ import annotations

import math
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from kvboost_triton.cache.chunk import Chunk, Provenance, Tokens, common_length, content_hash, loose_root, prefix_hash
from kvboost_triton.cache.eviction import EvictionOrder
from kvboost_triton.cache.pool import PagePool
from kvboost_triton.cache.windows import WindowIndex
from kvboost_triton.options import EngineOptions


class Prefix(NamedTuple):
    """The longest start of a prompt that is cached."""

    length: int
    chunks: list[Chunk]
    pages: Tokens  # the last may hold other text after the prefix's end


@dataclass(eq=False)
class Chain:
    """Positions [start, limit) of a request, which it publishes as it computes them."""

    root: bytes
    provenance: Provenance = Provenance.EXACT
    start: int = 0
    limit: int = 1 << 31
    published: int = 0
    tip: Chunk | None = None  # the last whole chunk published


class ChunkStore:
    """Trees of chunks over one page pool, one tree for each root hash.

    A chunk shares the pages of the request that computed it. That request may go on writing after
    the end of a short chunk; anyone else copies such a page first. So a cached slot never changes.
    """

    def __init__(self, pool: PagePool, options: EngineOptions, max_idle_pages: int) -> None:
        self.pool = pool
        self.chunk_size, self.page_size = options.chunk_size, options.block_size
        self.chunks: dict[bytes, Chunk] = {}  # by prefix hash
        self.windows = WindowIndex()
        self.evictions = 0
        self._roots: dict[bytes, Chunk] = {}
        self._order = EvictionOrder(options.recency_window_chunks)
        self._max_idle_pages = max_idle_pages
        self._max_chunks = math.inf if options.max_chunks is None else options.max_chunks

    def match(self, root: bytes, tokens: Tokens) -> Prefix:
        """Follow the chain of whole chunks, then go on inside the best child of the last."""
        chunks, pages, length = [], array("i"), 0
        chunk = self._roots.get(root)
        while chunk is not None and length == chunk.stop < len(tokens):
            piece = tokens[length : length + self.chunk_size]
            child = self.chunks.get(prefix_hash(chunk.prefix_hash, piece))
            chunk, shared = (child, len(piece)) if child and child.tokens == piece else chunk.best_child(piece)
            if not shared:
                break
            chunks.append(chunk)
            pages += chunk.pages
            length += shared
        return Prefix(length, chunks, pages[: -(-length // self.page_size)])

    def touch(self, chunks: list[Chunk]) -> None:
        self._order.use(chunks)

    def publish(self, chain: Chain, tokens: Tokens, pages: Tokens, stop: int) -> None:
        """Cache the chain's part of `tokens[:stop]`, whose KV is in `pages`."""
        stop = min(stop, chain.limit)
        if stop <= chain.published:
            return
        tip = chain.tip
        if tip is None or self.chunks.get(tip.prefix_hash) is not tip:
            top = loose_root(chain.root) if chain.provenance == Provenance.MOVED else chain.root
            tip = self._roots.get(top) or Chunk(top, root=chain.root)
        for start in range(chain.start + tip.depth + len(tip.tokens), stop, self.chunk_size):
            piece = tokens[start : min(start + self.chunk_size, stop)]
            chunk = self._insert(chain, tip, piece, start, pages)
            if len(piece) == self.chunk_size:
                tip = chunk
        chain.tip, chain.published = tip if tip.parent else None, stop

    def allocate(self, count: int) -> list[int]:
        """Pages for a request, which has made sure that so many are available."""
        while self.pool.free < count:
            self._evict()
        return self.pool.allocate(count)

    def trim(self) -> None:
        """Evict down to the budgets."""
        while self.pool.idle > self._max_idle_pages or len(self.chunks) > self._max_chunks:
            self._evict()

    def clear(self, root: bytes | None = None) -> None:
        """Forget what is under one root hash, or everything."""
        doomed = [tree for tree in self._roots.values() if root in (None, tree.root)]
        for chunk in doomed:
            doomed += chunk.children
        for chunk in reversed(doomed):
            if chunk.parent:
                self._remove(chunk)

    def _insert(self, chain: Chain, parent: Chunk, piece: Tokens, start: int, pages: Tokens) -> Chunk:
        outgrown = None
        for sibling in parent.neighbours(piece):
            shared = common_length(sibling.tokens, piece)
            if shared == len(piece):
                return sibling
            if shared == len(sibling.tokens):
                outgrown = sibling
        own = pages[start // self.page_size : -(-(start + len(piece)) // self.page_size)]
        hashes = prefix_hash(parent.prefix_hash, piece), content_hash(chain.root, piece)
        chunk = Chunk(*hashes, piece, start, own, parent, chain.root, chain.provenance, start - chain.start)
        if parent.parent is None:
            self._roots[parent.prefix_hash] = parent
        parent.adopt(chunk)
        self.chunks[chunk.prefix_hash] = chunk
        self.windows.add(chunk)
        self.pool.keep(own)
        self._order.use([chunk], like=outgrown)
        if outgrown:
            self._remove(outgrown)
        return chunk

    def _evict(self) -> None:
        self._remove(self._order.victim(lambda chunk: self.pool.unused(chunk.pages) > 0))
        self.evictions += 1

    def _remove(self, leaf: Chunk) -> None:
        parent = leaf.parent
        assert parent is not None
        parent.disown(leaf)
        if parent.parent is None and not parent.children:
            del self._roots[parent.prefix_hash]
        del self.chunks[leaf.prefix_hash]
        self.windows.remove(leaf)
        self._order.forget(leaf)
        self.pool.drop(leaf.pages)
