"""Finds what is new in a prompt with moved spans: where its question stands, and what an edit has changed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from kvboost_triton.batch import Ints, Tokens
from kvboost_triton.cache.keys import tokens_of
from kvboost_triton.cache.span_index import Span
from kvboost_triton.repair.lexicon import COMMON_TOKENS, Lexicon
from kvboost_triton.repair.seen_prompts import ENDING

QUESTION = 12  # fewer new tokens than this after the last span are not taken for a question
CLAUSE = 12  # the tokens over which a text's likeness to the spans is counted
POINTED = 3  # how much of it a request with no question mark needs
NEAR = 64  # how many tokens above a span are compared with those that it was computed under
OTHER_PLACE = 32  # a span now stands elsewhere if so many kinds of token differ there
ECHO = 10  # a changed word, and the tokens after it that take it in


class News(NamedTuple):
    asks_last: bool  # whether a question follows the spans, so that its attention can say what matters in them
    rearranged: bool  # whether a span follows quite other text than it was computed after
    echoes: Ints  # moved positions that repeat a word which was added or removed above them, the rarest first


NO_NEWS = News(False, False, np.zeros(0, np.int32))


def read(tokens: Tokens, cached: int, spans: Sequence[Span], known_ending: int, lexicon: Lexicon) -> News:
    """`cached` tokens are an exact prefix, and an earlier prompt has ended in the same `known_ending` tokens."""
    text = np.array(tokens, dtype=np.int32)
    moved = np.zeros(len(tokens), dtype=np.bool_)
    changed_at = dict[int, int]()
    gaps = list[Tokens]()
    rearranged = False
    reached = cached
    for span in spans:
        moved[span.start : span.stop] = True
        gap = tokens[max(reached, span.start - NEAR) : span.start]
        was_above = _text_above(span)
        is_above = tokens[max(0, span.start - 2 * NEAR) : span.start]
        removed = set(was_above[-NEAR:]).difference(is_above)
        arrived = set(is_above[-NEAR:]).difference(was_above)
        rearranged |= not span.is_after_moved and len(removed) + len(arrived) >= OTHER_PLACE
        for word in filter(lexicon.is_word, removed | arrived.intersection(gap)):
            changed_at.setdefault(word, span.start)
        gaps.append(gap)
        reached = span.stop
    ending = tokens[reached:]
    is_template = known_ending + 3 >= min(len(ending), ENDING)  # a span does not always stop at the same token
    if is_template:  # the question may have been asked before too, and be in the prefix
        gaps[0] = tokens[max(0, spans[0].start - NEAR) : spans[0].start]
    asks_last = len(ending) >= QUESTION and _asks_last(ending[-ENDING:], gaps, text[moved], is_template, lexicon)
    return News(asks_last, rearranged, _echoes(text, moved, changed_at))


def _text_above(span: Span) -> Tokens:
    """The last tokens that stood before a span where it was computed."""
    chunk, _, low, _ = next(span.pieces())
    above = chunk.tokens[:low]
    while len(above) < 2 * NEAR and chunk.parent:
        chunk = chunk.parent
        above = chunk.tokens + above
    return tokens_of(above[-2 * NEAR :])


def _asks_last(ending: Tokens, gaps: Sequence[Tokens], moved: Ints, is_template: bool, lexicon: Lexicon) -> bool:
    """Whether the ending is the question, rather than new text further up. A question is like what it is about."""
    if moved.max() < COMMON_TOKENS:  # there are no words to go by
        return True
    marked_last = any(map(lexicon.has_question_mark, ending))
    marked_earlier = any(lexicon.has_question_mark(token) for gap in gaps for token in gap)
    if marked_earlier and not marked_last:
        return False
    known = {*moved.tolist(), *itertools.pairwise(moved.tolist())}
    last = _likeness(ending, known, lexicon)
    if marked_last and not (marked_earlier or is_template):
        return last > 0
    known -= {*ending, *itertools.pairwise(ending)}  # a question may stand in both places
    return last >= (1 if marked_last else POINTED) and all(_likeness(gap, known, lexicon) < last for gap in gaps)


def _likeness(text: Tokens, known: Set[object], lexicon: Lexicon) -> int:
    """The most that any clause of a text shares with the spans: its words, and its pairs of tokens with a word."""
    words = [token in known and lexicon.is_word(token) for token in text]
    pairs = [pair in known and any(map(lexicon.is_word, pair)) for pair in itertools.pairwise(text)]
    return max((sum(words[at : at + CLAUSE]) + sum(pairs[at : at + CLAUSE]) for at in range(len(text))), default=0)


def _echoes(text: Ints, moved: np.ndarray, changed_at: dict[int, int]) -> Ints:
    places = np.flatnonzero(moved & np.isin(text, list(changed_at)))
    places = places[places >= [changed_at[word] for word in text[places].tolist()]]
    _, which, counts = np.unique(text[places], return_inverse=True, return_counts=True)
    followed = (places[np.argsort(counts[which], kind="stable"), None] + np.arange(ECHO)).ravel()
    followed = followed[moved[np.minimum(followed, len(text) - 1)]]  # the last token is never moved
    return np.array(list(dict.fromkeys(followed.tolist())), dtype=np.int32)
