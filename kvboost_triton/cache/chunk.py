"""Defines the chunk, which is the unit of caching, the trees that chunks form, and the hashes that name them."""

from __future__ import annotations

import bisect
import hashlib
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter

import numpy as np

from kvboost_triton.batch import Tokens

# A snapshot of recurrent state is a chunk too. It is a leaf, whose tokens are this marker, which is no token id, and
# then the tokens from its parent's end to where it was taken.
SNAPSHOT = (1 << 31) - 1


def snapshot_tokens(text: Tokens) -> Tokens:
    """Return the tokens of the snapshot that is taken after `text`, which follows its parent."""
    return array("i", [SNAPSHOT]) + text


def root_hash(*identity: object) -> bytes:
    """Return the hash that a tree starts from. KV is shared only between requests with the same one."""
    return hashlib.sha256(json.dumps(identity).encode()).digest()


def prefix_hash(previous: bytes, tokens: Tokens) -> bytes:
    """Return the hash that names a chunk together with all the tokens before it."""
    return hashlib.sha256(b"prefix" + previous + tokens.tobytes()).digest()


def after_moved_root(root: bytes) -> bytes:
    """Return the hash of the tree for KV that was computed after a moved span. No prefix is looked for in it."""
    return hashlib.sha256(b"loose" + root).digest()


def common_length(first: Tokens, second: Tokens) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(first), len(second))
    first = first[:length]
    second = second[:length]
    if first == second:
        return length
    return int((np.frombuffer(first, "i") != np.frombuffer(second, "i")).argmax())


class Provenance(IntEnum):
    """Names the worst approximation that went into some KV. It passes to all that is computed after it."""

    EXACT = 0
    QUANTISED = 1
    MOVED = 2  # computed after KV that was reused at another position


_tokens_of = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Chunk:
    """Describes a run of tokens whose KV is cached. A tree's root is a chunk with no tokens and no parent."""

    prefix_hash: bytes
    tokens: Tokens = field(default_factory=lambda: array("i"))  # as their cache keys
    start: int = 0  # the position at which its first token was computed
    pages: Tokens = field(default_factory=lambda: array("i"))  # empty while it is not in the pool
    parent: Chunk | None = field(default=None, repr=False)
    root: bytes = b""  # the root hash of the requests that may use it
    provenance: Provenance = Provenance.EXACT
    depth: int = 0  # how many tokens its ancestors hold
    long_rope: bool = False
    quantised_tokens: int = 0  # how many of its first tokens have been through quantisation, in the pool's copy
    uses: int = 1
    used_ns: int = 0  # the time of its last use, which becomes its file's modification time
    key_norm: float = 0.0  # the mean l2 norm of its keys; 0 if not known
    window_evicted: bool = False  # some of its pages have lost their window pages, and so the sliding-window layers' KV
    is_superseded: bool = False  # a snapshot of a chat that has since left a later one
    state_slot: int | None = None  # where a snapshot is while it goes straight to the tiers
    children: list[Chunk] = field(default_factory=list, repr=False)  # sorted by their tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens) - (1 if self.is_snapshot else 0)

    @property
    def is_snapshot(self) -> bool:
        return bool(self.tokens) and self.tokens[0] == SNAPSHOT

    @property
    def resident(self) -> bool:
        """Whether the pool has all of its KV."""
        return (bool(self.pages) and not self.window_evicted) or self.state_slot is not None

    def keys_until(self, end: int) -> list[Tokens]:
        """Return the keys of each chunk from the tree's root down to this one, and of this one its first `end`."""
        pieces = [self.tokens[:end]]
        ancestor = self.parent
        while ancestor:
            pieces.append(ancestor.tokens)
            ancestor = ancestor.parent
        return pieces[::-1]

    def add_child(self, child: Chunk) -> None:
        bisect.insort(self.children, child, key=_tokens_of)

    def remove_child(self, child: Chunk) -> None:
        del self.children[bisect.bisect_left(self.children, child.tokens, key=_tokens_of)]

    def neighbours(self, tokens: Tokens) -> list[Chunk]:
        """Return the children that sort on either side of these tokens. No other has a longer prefix in common."""
        at = bisect.bisect_left(self.children, tokens, key=_tokens_of)
        return self.children[max(0, at - 1) : at + 1]

    def snapshots(self, text: Tokens) -> Iterator[Chunk]:
        """Yield the children that are snapshots within `text`, which follows this chunk. The latest comes first."""
        key = snapshot_tokens(text)
        while key:
            at = bisect.bisect_right(self.children, key, key=_tokens_of)
            if not at:
                return
            child = self.children[at - 1]
            shared = common_length(child.tokens, key)
            if shared == len(child.tokens):
                yield child
            key = key[: min(shared, len(child.tokens) - 1)]

    def best_child(self, tokens: Tokens) -> tuple[Chunk, int]:
        """Return the child with the longest prefix in common with these tokens, and that length, which may be 0."""
        options = [(child, common_length(child.tokens, tokens)) for child in self.neighbours(tokens)]
        return max(options, key=lambda option: option[1], default=(self, 0))
