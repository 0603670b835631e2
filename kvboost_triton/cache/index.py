"""Which text is cached, in whatever tier: trees of chunks, one for each root hash."""

from __future__ import annotations

from collections.abc import Iterator

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.span_index import SpanIndex


class ChunkIndex:
    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self.chunks: dict[bytes, Chunk] = {}  # by prefix hash
        self.roots: dict[bytes, Chunk] = {}
        self.windows = SpanIndex(chunk_size)

    def __contains__(self, chunk: Chunk) -> bool:
        return self.chunks.get(chunk.prefix_hash) is chunk

    def top(self, key: bytes, root: bytes) -> Chunk:
        """The root of a tree. A new one stays out of the index until it has a child."""
        return self.roots.get(key) or Chunk(key, root=root)

    def match(self, root: bytes, tokens: Tokens) -> tuple[list[Chunk], int]:
        """Follow the chain of whole chunks, then go on inside the best child of the last. Also says how far."""
        chunks = []
        length = 0
        size = self.chunk_size
        chunk = self.roots.get(root)
        while chunk is not None and chunk.children and length < len(tokens):
            piece = tokens[length : length + size]
            only = chunk.children[0]
            chunk, shared = (only, len(piece)) if only.tokens == piece else chunk.best_child(piece)
            if shared:
                chunks.append(chunk)
                length += shared
            if shared < size:
                break
        return chunks, length

    def snapshots(self, root: bytes, chunks: list[Chunk], text: Tokens) -> Iterator[Chunk]:
        """The snapshots within a text that `match` has found in these chunks, the latest first."""
        parents = [self.top(root, root), *chunks[: len(text) // self.chunk_size]]
        for parent in reversed(parents):
            if parent.children and parent.children[-1].is_snapshot:
                yield from parent.snapshots(text[parent.stop : parent.stop + self.chunk_size - 1])

    def known_length(self, root: bytes, tokens: Tokens, needs_snapshot: bool) -> tuple[list[Chunk], int]:
        """Like `match`, but a recurrent model knows a text only as far as its last snapshot."""
        chunks, length = self.match(root, tokens)
        if needs_snapshot:
            length = next((one.stop for one in self.snapshots(root, chunks, tokens[: min(length, len(tokens) - 1)])), 0)
        return chunks, length

    def link(self, chunk: Chunk, parent: Chunk) -> None:
        if parent.parent is None:
            self.roots[parent.prefix_hash] = parent
        chunk.parent = parent
        chunk.depth = parent.depth + len(parent.tokens)
        parent.adopt(chunk)
        self.chunks[chunk.prefix_hash] = chunk
        self.windows.add(chunk)

    def unlink(self, leaf: Chunk) -> None:
        parent = leaf.parent
        assert parent is not None
        parent.disown(leaf)
        if parent.parent is None and not parent.children:
            del self.roots[parent.prefix_hash]
        del self.chunks[leaf.prefix_hash]
        self.windows.remove(leaf)

    def family(self, ancestors: list[Chunk]) -> list[Chunk]:
        """These chunks and all their descendants, each before its parent. Roots are left out."""
        found = list(ancestors)
        for chunk in found:
            found += chunk.children
        return [chunk for chunk in reversed(found) if chunk.parent]
