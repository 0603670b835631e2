"""Finds what is new in a prompt with moved spans: where its question stands, and what an edit has changed.

A word here is a token with a high id. Vocabularies are numbered from the commonest token on, so those are rare.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvboost_triton.batch import Ints, Tokens
from kvboost_triton.cache.windows import Span
from kvboost_triton.reuse.seen import ENDING

QUESTION = 12  # fewer new tokens than this after the last span are not taken for a question
COMMON_TOKENS = 1024  # ids below this are no words
NEAR = 64  # how many tokens above a span are compared with those that it was computed under
OTHER_PLACE = 32  # a span now stands elsewhere if so many kinds of token differ there
ECHO = 10  # a changed word, and the tokens after it that take it in


class News(NamedTuple):
    asks_last: bool  # whether a question follows the spans, so that its attention can say what matters in them
    rearranged: bool  # whether a span follows quite other text than it was computed after
    echoes: Ints  # moved positions that repeat a word which was added or removed above them, the rarest first


NO_NEWS = News(False, False, np.zeros(0, np.int32))


def read(tokens: Tokens, cached: int, spans: Sequence[Span], known_ending: int) -> News:
    """`cached` tokens are an exact prefix, and an earlier prompt has ended in the same `known_ending` tokens."""
    text, moved = np.array(tokens, dtype=np.int32), np.zeros(len(tokens), dtype=np.bool_)
    changed_at, added, rearranged, reached = dict[int, int](), set[int](), False, cached
    for span in spans:
        moved[span.start : span.stop] = True
        gap, before = set(tokens[max(reached, span.start - NEAR) : span.start]), _text_above(span)
        now = set(tokens[max(0, span.start - 2 * NEAR) : span.start])
        removed = set(before[-NEAR:]) - now
        if span.chunks[0][0].start == span.chunks[0][0].depth:  # or what stood above it is not all known
            arrived = set(tokens[max(0, span.start - NEAR) : span.start]).difference(before)
            rearranged |= len(removed) + len(arrived) >= OTHER_PLACE
        for word in _words(removed | gap.difference(before)):
            changed_at.setdefault(word, span.start)
        added, reached = added | gap.difference(before), span.stop
    return News(
        _asks_last(tokens[reached:], added, _words(set(np.unique(text[moved]).tolist())), known_ending),
        rearranged,
        _echoes(text, moved, changed_at),
    )


def _words(tokens: set[int]) -> set[int]:
    return {token for token in tokens if token >= COMMON_TOKENS}


def _text_above(span: Span) -> Tokens:
    """The last tokens that stood before a span where it was computed."""
    chunk, _, low, _ = next(span.pieces())
    above = chunk.tokens[:low]
    while len(above) < 2 * NEAR and chunk.parent:
        chunk = chunk.parent
        above = chunk.tokens + above
    return above[-2 * NEAR :]


def _asks_last(ending: Tokens, added: set[int], moved_words: set[int], known_ending: int) -> bool:
    """A question shares words with the text that it is about, and a fixed instruction comes again and again."""
    if len(ending) < QUESTION:
        return False
    last = moved_words.intersection(ending[-ENDING:])
    earlier = (moved_words & added) - last
    if known_ending + QUESTION // 4 >= min(len(ending), ENDING):  # a span's end is not always at the same token
        return len(last) > len(earlier)
    return len(last) >= (2 if len(earlier) > 1 else 1) or not moved_words


def _echoes(text: Ints, moved: np.ndarray, changed_at: dict[int, int]) -> Ints:
    places = np.flatnonzero(moved & np.isin(text, list(changed_at)))
    places = places[places >= [changed_at[word] for word in text[places].tolist()]]
    _, which, counts = np.unique(text[places], return_inverse=True, return_counts=True)
    followed = (places[np.argsort(counts[which], kind="stable"), None] + np.arange(ECHO)).ravel()
    followed = followed[moved[np.minimum(followed, len(text) - 1)]]  # the last token is never moved
    return np.array(list(dict.fromkeys(followed.tolist())), dtype=np.int32)
