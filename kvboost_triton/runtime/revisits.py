"""Remembers how approximate requests began, so that text which keeps coming back gets computed exactly."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from kvboost_triton.cache.chunk import Tokens

BLOCK = 32
MAX_BLOCKS = 1 << 16
VISITS = 3  # how many later requests share the work of making a text exact


def _keys(root: bytes, tokens: Tokens) -> Iterator[int]:
    """A name for the text up to the end of each block. A collision costs only some work."""
    key = hash(root)
    for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
        yield (key := hash((key, tokens[start : start + BLOCK].tobytes())))


class Revisits:
    def __init__(self) -> None:
        self._visits: OrderedDict[int, int] = OrderedDict()

    def record(self, root: bytes, tokens: Tokens) -> None:
        for key in reversed(list(_keys(root, tokens))):  # so that a text is forgotten from its end
            self._visits[key] = min(self._visits.pop(key, 0) + 1, VISITS)
        while len(self._visits) > MAX_BLOCKS:
            self._visits.popitem(last=False)

    def exact_until(self, root: bytes, tokens: Tokens, cached: int) -> int:
        """How far to compute exactly: a third of the text that has come before, then half of the rest, then all."""
        visits = []
        for key in _keys(root, tokens):
            if key not in self._visits:
                break
            visits.append(self._visits[key])
        known, visits = len(visits) * BLOCK, visits[cached // BLOCK :]
        if not visits:
            return cached
        # A chat grows as fast as the shares catch up, so at some point the gap has to be closed at once.
        if visits[0] == VISITS and 2 * (known - cached) <= len(tokens):
            return known
        return min(known, cached + int(sum(BLOCK / (VISITS + 1 - count) for count in visits)))

    def clear(self) -> None:
        self._visits.clear()
