"""Indexes the cached chunks of all tiers, as one tree for each root hash."""

from __future__ import annotations

from collections.abc import Iterator

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk, Provenance
from kvboost_triton.cache.span_index import SpanIndex

_Copy = tuple[str, bytes]  # a tier's name and a chunk's prefix hash


class ChunkIndex:
    """Finds chunks by prefix, by hash and by span. Only `ChunkStore` changes it.

    It also keeps the orphans: chunks that a storage tier has, but whose parent is not in the index. A chunk is of no
    use without its parent, so no search finds them.
    """

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self.chunks: dict[bytes, Chunk] = {}  # by prefix hash
        self.roots: dict[bytes, Chunk] = {}
        self.spans = SpanIndex(chunk_size)
        self._orphans: dict[bytes, dict[_Copy, Chunk]] = {}  # by the prefix hash of the missing parent
        self._missing_parents: dict[_Copy, bytes] = {}  # that hash, for each orphan

    def __contains__(self, chunk: Chunk) -> bool:
        return self.chunks.get(chunk.prefix_hash) is chunk

    def top(self, key: bytes, root: bytes) -> Chunk:
        """Return the root chunk of the tree with hash `key`. A new one stays out of the index until it has a child."""
        return self.roots.get(key) or Chunk(key, root=root)

    def match(self, root: bytes, tokens: Tokens) -> tuple[list[Chunk], int]:
        """Return the chunks that hold the longest cached prefix of `tokens`, and its length. It may end inside one."""
        chunks = []
        length = 0
        size = self.chunk_size
        chunk = self.roots.get(root)
        while chunk is not None and chunk.children and length < len(tokens):
            piece = tokens[length : length + size]
            if chunk.children[0].tokens == piece:  # most chunks have one child, and this saves the search
                chunk = chunk.children[0]
                shared = len(piece)
            else:
                chunk, shared = chunk.best_child(piece)
            if shared:
                chunks.append(chunk)
                length += shared
            if shared < size:
                break
        return chunks, length

    def snapshots(self, root: bytes, chunks: list[Chunk], text: Tokens) -> Iterator[Chunk]:
        """Yield the snapshots within `text`, which `match` has found in these chunks. The latest comes first."""
        parents = [self.top(root, root), *chunks[: len(text) // self.chunk_size]]
        for parent in reversed(parents):
            if parent.children and parent.children[-1].is_snapshot:
                yield from parent.snapshots(text[parent.stop : parent.stop + self.chunk_size - 1])

    def known_length(self, root: bytes, tokens: Tokens, needs_snapshot: bool) -> tuple[list[Chunk], int]:
        """Return what `match` does. With `needs_snapshot`, the length ends at the last snapshot of recurrent state."""
        chunks, length = self.match(root, tokens)
        if needs_snapshot:
            matched = tokens[: min(length, len(tokens) - 1)]  # the last token is computed, for its logits
            length = next((snapshot.stop for snapshot in self.snapshots(root, chunks, matched)), 0)
        return chunks, length

    def link(self, chunk: Chunk, parent: Chunk) -> None:
        if parent.parent is None:
            self.roots[parent.prefix_hash] = parent
        chunk.parent = parent
        chunk.depth = parent.depth + len(parent.tokens)
        parent.add_child(chunk)
        self.chunks[chunk.prefix_hash] = chunk
        self.spans.add(chunk)

    def unlink(self, leaf: Chunk) -> None:
        parent = leaf.parent
        assert parent is not None
        parent.remove_child(leaf)
        if parent.parent is None and not parent.children:
            del self.roots[parent.prefix_hash]
        del self.chunks[leaf.prefix_hash]
        self.spans.remove(leaf)

    def family(self, ancestors: list[Chunk]) -> list[Chunk]:
        """Return these chunks and all their descendants, each before its parent. Roots are left out."""
        found = list(ancestors)
        for chunk in found:
            found += chunk.children
        return [chunk for chunk in reversed(found) if chunk.parent]

    def add_orphan(self, tier: str, chunk: Chunk, parent: bytes) -> None:
        """Remember that a tier has a copy of a chunk, until `adopt_orphans` is called for its parent."""
        self._missing_parents[tier, chunk.prefix_hash] = parent
        self._orphans.setdefault(parent, {})[tier, chunk.prefix_hash] = chunk

    def adopt_orphans(self, parent: Chunk) -> list[tuple[str, Chunk]]:
        """Link the orphans that descend from a chunk or a root. Return each with the tier that has its copy."""
        adopted = []
        parents = [parent]
        for parent in parents:
            for (tier, name), orphan in self._orphans.pop(parent.prefix_hash, {}).items():
                del self._missing_parents[tier, name]
                if not self._can_follow(orphan, parent):
                    continue
                if name not in self.chunks:  # this process may have computed it too, or another tier may have it
                    self.link(orphan, parent)
                adopted.append((tier, self.chunks[name]))
                parents.append(self.chunks[name])
        return adopted

    def forget_orphan(self, tier: str, name: bytes) -> None:
        parent = self._missing_parents.pop((tier, name), None)
        if parent is not None:
            del self._orphans[parent][tier, name]
            if not self._orphans[parent]:
                del self._orphans[parent]

    def forget_orphans(self) -> None:
        self._orphans.clear()
        self._missing_parents.clear()

    def _can_follow(self, chunk: Chunk, parent: Chunk) -> bool:
        """Return whether a stored chunk fits below a parent. It comes from another process, so this is checked."""
        is_root_or_full = len(parent.tokens) in (0, self.chunk_size)
        return is_root_or_full and (chunk.provenance == Provenance.MOVED or chunk.start == parent.stop)
