"""Chunks of cached text, the trees that they form, and the hashes that name them."""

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

# A snapshot of recurrent state is a chunk too: a leaf whose tokens are this one, which no text has, and then the
# text from its parent's end to where it was taken.
SNAPSHOT = (1 << 31) - 1


def snapshot_tokens(text: Tokens) -> Tokens:
    return array("i", [SNAPSHOT]) + text


def root_hash(*identity: object) -> bytes:
    """The hash that a tree starts from. Text is shared only between requests with the same one."""
    return hashlib.sha256(json.dumps(identity).encode()).digest()


def prefix_hash(previous: bytes, tokens: Tokens) -> bytes:
    """Names a chunk together with all the text before it."""
    return hashlib.sha256(b"prefix" + previous + tokens.tobytes()).digest()


def after_moved_root(root: bytes) -> bytes:
    """Where text that was computed after a moved span hangs. No prefix is ever looked for under it."""
    return hashlib.sha256(b"loose" + root).digest()


def common_length(first: Tokens, second: Tokens) -> int:
    """How many tokens the two begin with in common."""
    length = min(len(first), len(second))
    first = first[:length]
    second = second[:length]
    return length if first == second else int((np.frombuffer(first, "i") != np.frombuffer(second, "i")).argmax())


class Provenance(IntEnum):
    """The worst that went into some KV. It passes to all that is computed after it."""

    EXACT = 0
    QUANTISED = 1
    MOVED = 2


_tokens_of = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Chunk:
    """A run of tokens whose KV is cached. A tree's root is a chunk with no tokens and no parent."""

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
    used_ns: int = 0  # when, for the disk
    key_norm: float = 0.0  # the mean l2 norm of its keys; 0 if not known
    hollow: bool = False  # some of its pages have lost their frames, and so the KV of the layers with a window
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
        return (bool(self.pages) and not self.hollow) or self.state_slot is not None

    def keys_until(self, end: int) -> list[Tokens]:
        """Return the keys of each chunk from the tree's root down to this one, and of this one its first `end`."""
        pieces = [self.tokens[:end]]
        ancestor = self.parent
        while ancestor:
            pieces.append(ancestor.tokens)
            ancestor = ancestor.parent
        return pieces[::-1]

    def adopt(self, child: Chunk) -> None:
        bisect.insort(self.children, child, key=_tokens_of)

    def disown(self, child: Chunk) -> None:
        del self.children[bisect.bisect_left(self.children, child.tokens, key=_tokens_of)]

    def neighbours(self, tokens: Tokens) -> list[Chunk]:
        """The children on either side of these tokens. None of the others has more in common with them."""
        at = bisect.bisect_left(self.children, tokens, key=_tokens_of)
        return self.children[max(0, at - 1) : at + 1]

    def snapshots(self, text: Tokens) -> Iterator[Chunk]:
        """The children that are snapshots within a text that follows this chunk, the latest first."""
        key = snapshot_tokens(text)
        while key and (at := bisect.bisect_right(self.children, key, key=_tokens_of)):
            child = self.children[at - 1]
            if (shared := common_length(child.tokens, key)) == len(child.tokens):
                yield child
            key = key[: min(shared, len(child.tokens) - 1)]

    def best_child(self, tokens: Tokens) -> tuple[Chunk, int]:
        """The child that begins most like these tokens, and for how many of them; 0 if none does."""
        options = [(child, common_length(child.tokens, tokens)) for child in self.neighbours(tokens)]
        return max(options, key=lambda option: option[1], default=(self, 0))
