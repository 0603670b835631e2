"""Cache keys: what the cache hashes and compares in place of tokens.

A key is usually the token itself. Inside a scope, such as an end user's part of a prompt, it is the negative number
`~(tag << TOKEN_BITS | token)`. So it is never a token id, and equal keys always stand for equal tokens.

One tag is too short to tell scopes apart. So the tags of a scope's first `SIGNATURE_KEYS` keys spell out 176 bits of
a hash of its name, its signature, and cached KV inside a scope is used only where the whole signature matches.
The later tags depend on the name and the token alone, so that a text can be found at another position.
"""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvboost_triton.batch import Tokens

TOKEN_BITS = 20
TAG_BITS = 11
SIGNATURE_KEYS = 16
_TOKEN_MASK = (1 << TOKEN_BITS) - 1
_TAG_MASK = (1 << TAG_BITS) - 1
_HASH_BITS = 42  # of the multiplier that draws a tag from a token. Their product fits in an int64
_NOWHERE = 1 << 31  # a position that no sequence reaches


def tokens_of(keys: Tokens) -> Tokens:
    """Return the tokens that these keys stand for."""
    values = np.frombuffer(keys, np.int32)
    return array("i", np.where(values < 0, ~values & _TOKEN_MASK, values).tobytes())


def _check_token(token: int) -> None:
    if token > _TOKEN_MASK:
        raise ValueError(f"user works with token ids up to {_TOKEN_MASK}, not {token}: give a cache_salt instead")


class KeyScope:
    """Makes the keys for the positions from `start` on, whose KV is shared only within scopes of the same name."""

    def __init__(self, name: str, start: int) -> None:
        self.start = start
        self.digest = hashlib.sha256(b"scope" + name.encode(errors="surrogatepass")).digest()
        words = np.frombuffer(hashlib.shake_256(self.digest).digest(8 * (SIGNATURE_KEYS + 2)), "<u8").tolist()
        self._signature = [word & _TAG_MASK for word in words[:SIGNATURE_KEYS]]
        self._multiplier = words[-2] % (1 << _HASH_BITS) | 1
        self._addend = words[-1] % (1 << _HASH_BITS)

    def keys(self, tokens: Tokens, signed_at: int = 0) -> Tokens:
        """Return a sequence's keys. Tokens that are cached without what precedes them are `signed_at` their start."""
        start = max(self.start, signed_at)
        scoped = np.array(tokens[start:], np.int64)
        _check_token(int(scoped.max(initial=0)))
        tags = self._tag(scoped)
        tags[:SIGNATURE_KEYS] = self._signature[: len(tags)]
        return tokens[:start] + array("i", (~(tags << TOKEN_BITS | scoped)).astype(np.int32).tobytes())

    def key(self, position: int, token: int) -> int:
        """Return the key of one token."""
        offset = position - self.start
        if offset < 0:
            return token
        _check_token(token)
        tag = self._signature[offset] if offset < SIGNATURE_KEYS else self._tag(token)
        return ~(tag << TOKEN_BITS | token)

    def confirmed(self, length: int) -> int:
        """Return how much of a match of `length` can be used. One that ends inside the signature may be another's."""
        return self.start if self.start < length < self.start + SIGNATURE_KEYS else length

    def has_signed(self, pieces: Iterable[Tokens]) -> bool:
        """Return whether some cached keys, given in order from their tree's root, hold this scope's signature."""
        tags: list[int] = []
        for piece in pieces:
            if piece and piece[-1] < 0:  # a scope has no end, so otherwise no key of this piece is in one
                tags += (~key >> TOKEN_BITS for key in piece if key < 0)
            if len(tags) >= SIGNATURE_KEYS:
                break
        return tags[:SIGNATURE_KEYS] == self._signature

    def _tag(self, tokens: Any) -> Any:
        """Return the tag of a token, or of each in an array."""
        return (tokens * self._multiplier + self._addend) >> (_HASH_BITS - TAG_BITS) & _TAG_MASK


class _NoScope(KeyScope):
    """Leaves every key the token itself, and copies nothing."""

    def __init__(self) -> None:
        super().__init__("", _NOWHERE)
        self.digest = b""

    def keys(self, tokens: Tokens, signed_at: int = 0) -> Tokens:
        return tokens


NO_SCOPE: KeyScope = _NoScope()
