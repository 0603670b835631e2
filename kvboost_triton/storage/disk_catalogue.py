"""Which chunks have a file, and where the files that a scan has found hang in the index."""

from __future__ import annotations

from collections.abc import Callable

from kvboost_triton.cache.chunk import Chunk, after_moved_root
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.cache.tier import Lost
from kvboost_triton.storage.chunkfile import Header


class Catalogue:
    """Links each file to its chunk in the index. An orphan, whose parent is not in the index, waits for it."""

    def __init__(self, index: ChunkIndex, lost: Lost, name_of: Callable[[Chunk], str]) -> None:
        self._index = index
        self._lost = lost
        self._name_of = name_of
        self._linked: dict[str, Chunk] = {}  # by file name
        self._orphans: dict[bytes, dict[str, Chunk]] = {}  # by the prefix hash of the parent that they lack
        self._lacks: dict[str, bytes] = {}  # that hash, for each orphan

    def __contains__(self, chunk: Chunk) -> bool:
        return self._linked.get(self._name_of(chunk)) is chunk

    def __len__(self) -> int:
        return len(self._linked)

    def linked(self, name: str) -> Chunk | None:
        return self._linked.get(name)

    def add(self, chunk: Chunk) -> None:
        """Enter the file that is about to be written for a chunk."""
        self.forget_orphan(self._name_of(chunk))
        self._linked[self._name_of(chunk)] = chunk

    def enter(self, header: Header, chunk: Chunk) -> None:
        """Enter a file that a scan has found."""
        name = self._name_of(chunk)
        parent = header.parent
        if name in self._linked:
            return
        self._orphan(name, chunk, parent)
        if parent in (header.root, after_moved_root(header.root)):
            self.attach_children(self._index.top(parent, header.root))
        elif parent in self._index.chunks:
            self.attach_children(self._index.chunks[parent])

    def drop(self, chunk: Chunk, *, keep: bool) -> None:
        """Unlink a chunk's file. With `keep`, it waits for the chunk's parent to come back."""
        del self._linked[self._name_of(chunk)]
        if keep and chunk.parent:
            self._orphan(self._name_of(chunk), chunk, chunk.parent.prefix_hash)

    def lose(self, chunk: Chunk) -> None:
        if chunk in self:
            self.drop(chunk, keep=False)
            self._lost(chunk)

    def attach_children(self, parent: Chunk) -> None:
        """Bring into the index the files that continue a chunk."""
        parents = [parent]
        for parent in parents:
            for name, chunk in self._orphans.pop(parent.prefix_hash, {}).items():
                del self._lacks[name]
                known = self._index.chunks.get(chunk.prefix_hash)  # this process may have computed it too
                if known is None:
                    self._index.link(known := chunk, parent)
                self._linked[name] = known
                parents.append(known)

    def forget_orphan(self, name: str) -> None:
        if parent := self._lacks.pop(name, None):
            del self._orphans[parent][name]
            if not self._orphans[parent]:
                del self._orphans[parent]

    def forget_orphans(self) -> None:
        self._orphans.clear()
        self._lacks.clear()

    def _orphan(self, name: str, chunk: Chunk, parent: bytes) -> None:
        self._lacks[name] = parent
        self._orphans.setdefault(parent, {})[name] = chunk
