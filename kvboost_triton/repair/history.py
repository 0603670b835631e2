"""Remembers how approximate requests began, so that text which keeps coming back gets computed exactly."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.keys import KeyScope

BLOCK = 32
MAX_BLOCKS = 1 << 16
VISITS = 3  # how many later requests share the work of making a text exact
CHEAP_VISIT = 1 / 8  # what one counts for that has needed next to no repair: there is then no hurry


def _keys(root: bytes, tokens: Tokens, scope: KeyScope) -> Iterator[int]:
    """A name for the text up to the end of each block. A collision costs only some work."""
    key = hash(root)
    for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
        owner = scope.digest if start + BLOCK > scope.start else b""
        yield (key := hash((key, owner, tokens[start : start + BLOCK].tobytes())))


class History(NamedTuple):
    """What was known of a prompt when it was admitted."""

    visits: tuple[float, ...] = ()  # to each of its first blocks, by approximate requests one after another
    turns: int = 0  # how many of those it continues, each in full

    def exact_until(self, cached: int) -> int:
        """How far to compute exactly: a third of the text that has come before, then half of the rest, then all."""
        visits = [count for count in self.visits if count >= 1]
        known = max(cached, len(visits) * BLOCK)
        if self.turns >= VISITS:  # a chat grows as fast as the shares catch up, so the gap has to be closed at once
            return known
        return min(known, cached + int(sum(BLOCK / (VISITS + 1 - count) for count in visits[cached // BLOCK :])))


class Revisits:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, tuple[float, int]] = OrderedDict()  # visits, and the turns that ended there

    def history(self, root: bytes, tokens: Tokens, scope: KeyScope, cached: int) -> History:
        keys = itertools.takewhile(self._blocks.__contains__, _keys(root, tokens, scope))
        known = [self._blocks[key] for key in keys]
        turns = max((turns for _, turns in known[cached // BLOCK :]), default=0)
        return History(tuple(visits for visits, _ in known), turns)

    def record(self, root: bytes, tokens: Tokens, scope: KeyScope, history: History, cheap: bool) -> None:
        """Count a visit to a text. Requests that ran side by side are one, since none did a share for the others."""
        keys = list(_keys(root, tokens, scope))
        for index in reversed(range(len(keys))):  # so that a text is forgotten from its end
            visits, turns = self._blocks.pop(keys[index], (0, 0))
            before = history.visits[index] if index < len(history.visits) else 0
            ended = history.turns + 1 if index == len(keys) - 1 and not cheap else 0
            is_catching_up = before >= 1
            now = int(before) + 1 if is_catching_up or not cheap else before + CHEAP_VISIT
            self._blocks[keys[index]] = max(visits, min(now, VISITS)), max(turns, ended)
        while len(self._blocks) > MAX_BLOCKS:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
