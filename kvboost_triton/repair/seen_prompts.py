"""Remembers earlier prompts by their hashes: to tell a chat that grows, and an ending that is only a template."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.batch import Tokens

MAX_KEYS = 1 << 16  # of each kind
ENDING = 64  # the most tokens of a prompt's end that are remembered
HEADER = 8  # so many last tokens need not come back in the next turn: a template may open an answer with them


def _start_hashes(root: bytes, tokens: Tokens) -> NDArray[np.uint64]:
    """A hash of each start of a text, the shortest first. A collision costs only some work."""
    places = np.arange(len(tokens), dtype=np.uint64) << np.uint64(32)
    terms = (np.array(tokens, dtype=np.uint64) | places) ^ np.uint64(hash(root) % (1 << 64))
    for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:  # SplitMix64's
        terms = (terms ^ terms >> np.uint64(29)) * np.uint64(multiplier)
    return (terms ^ terms >> np.uint64(31)).cumsum()


def _remember(keys: OrderedDict[int, None], latest: Iterable[int]) -> None:
    for key in latest:
        keys[key] = None
        keys.move_to_end(key)
    while len(keys) > MAX_KEYS:
        keys.popitem(last=False)


class SeenPrompts:
    def __init__(self) -> None:
        self._prompts: OrderedDict[int, None] = OrderedDict()
        self._endings: OrderedDict[int, None] = OrderedDict()
        self._lengths = np.zeros(MAX_KEYS, dtype=np.bool_)  # that a prompt has had, so that few starts are looked up

    def record(self, root: bytes, prompt: Tokens) -> None:
        """Remember a prompt, in place of those that it continues."""
        starts = _start_hashes(root, prompt[:-HEADER] if len(prompt) > 2 * HEADER else prompt)
        for key in self._prompts.keys() & self._candidates(starts):
            del self._prompts[key]
        _remember(self._prompts, starts[HEADER:][-1:].tolist())  # or it is too short to tell from others
        self._lengths[(len(starts) - 1) % MAX_KEYS] = True
        _remember(self._endings, _start_hashes(root, prompt[: -ENDING - 1 : -1]).tolist())

    def is_next_turn(self, root: bytes, prompt: Tokens) -> bool:
        """Whether a prompt is an earlier one, and more."""
        return not self._prompts.keys().isdisjoint(self._candidates(_start_hashes(root, prompt[: -2 * HEADER])))

    def known_ending(self, root: bytes, prompt: Tokens) -> int:
        """How many of its last tokens an earlier prompt has also ended in."""
        return sum(key in self._endings for key in _start_hashes(root, prompt[: -ENDING - 1 : -1]).tolist())

    def clear(self) -> None:
        self._prompts.clear()
        self._endings.clear()

    def _candidates(self, starts: NDArray[np.uint64]) -> list[int]:
        return starts[np.resize(self._lengths, len(starts))].tolist()
