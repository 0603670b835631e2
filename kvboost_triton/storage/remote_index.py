"""The keys under which a shared server holds a chunk, and by which a prompt finds it. See docs/disk-format.md."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk, prefix_hash, snapshot_tokens
from kvboost_triton.cache.span_index import MIN_SPAN, WINDOW, window_hashes

START_STEP = 16  # a chunk can be found by so many of its first tokens, or any multiple
HASH_BYTES = 32
NEAR_END = 256  # tokens
_MULTIPLIERS = np.frombuffer(hashlib.sha512(b"kvboost-triton anchors").digest(), "<u8")[:5] | np.uint64(1)


class Directory:
    def __init__(self, model: bytes, chunk_size: int) -> None:
        self._prefix = b"kvboost:1:" + model.hex()[:16].encode()
        self._chunk_size = chunk_size

    def key(self, kind: str, name: bytes) -> bytes:
        return b":".join([self._prefix, kind.encode(), name.hex().encode()])

    def starts(self, parent: bytes, tokens: Tokens) -> list[bytes]:
        """A key for each way that a chunk could begin in `tokens`, which follow a whole chunk or begin a tree."""
        keys = []
        for start in range(0, len(tokens), self._chunk_size):
            piece = tokens[start : start + self._chunk_size]
            names = [prefix_hash(parent, piece[:size]) for size in (*range(0, len(piece), START_STEP), None)]
            keys += [self.key("start", name) for name in names]
            parent = names[-1]
        return keys

    def snapshots(self, parent: bytes, tokens: Tokens, exists: Callable[[bytes], bool]) -> list[bytes]:
        """The names that snapshots would have: at each chunk's end, and anywhere near the end of the known text."""
        size = self._chunk_size
        parents = [(parent, 0)]
        for start in range(0, len(tokens) - size + 1, size):
            if not exists(parent := prefix_hash(parent, tokens[start : start + size])):
                break
            parents.append((parent, start + size))
        return [
            prefix_hash(name, snapshot_tokens(tokens[start : start + length]))
            for name, start in parents
            for length in range(size if start >= parents[-1][1] - max(size, NEAR_END) else 1)
        ]

    def anchors(self, root: bytes, tokens: Tokens) -> list[bytes]:
        """A key for the least window in every MIN_SPAN tokens, so that two texts which share so many share a key."""
        if len(tokens) < MIN_SPAN:
            return []
        least = sliding_window_view(window_hashes(tokens, _MULTIPLIERS), MIN_SPAN - WINDOW + 1).min(1)
        names = (hashlib.sha256(root + value.to_bytes(8, "little")).digest() for value in np.unique(least).tolist())
        return [self.key("anchor", name[:16]) for name in names]

    def entries(self, chunk: Chunk, card: bytes) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
        """The entries that lead to a chunk: those by its name or its start, and its anchors."""
        assert chunk.parent
        if chunk.is_snapshot:  # it is asked for by name
            return {self.key("card", chunk.prefix_hash): card}, {}
        ancestors = []
        text = chunk.tokens
        ancestor = chunk.parent
        while ancestor.parent:
            ancestors.append(ancestor.prefix_hash)
            if (lacking := len(chunk.tokens) + MIN_SPAN - 1 - len(text)) > 0:
                text = ancestor.tokens[-lacking:] + text
            ancestor = ancestor.parent
        name = chunk.prefix_hash
        starts = self.starts(chunk.parent.prefix_hash, chunk.tokens)
        entries = {self.key("card", name): card, self.key("line", name): b"".join(ancestors)}
        # The first key names only the parent, and is for a chunk too short for any other.
        entries |= dict.fromkeys(starts[1:] if len(chunk.tokens) >= START_STEP else starts, name)
        return entries, dict.fromkeys(self.anchors(chunk.root, text), name)
