"""The rules that look at a prompt's words: where its question stands, and what an edit has changed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.batch import Ints, Tokens
from kvboost_triton.cache.keys import tokens_of
from kvboost_triton.cache.span_index import Span
from kvboost_triton.repair.history import ENDING_TOKENS

COMMON_TOKENS = 1024  # a vocabulary begins with its commonest tokens, or with bytes and control tokens
MIN_QUESTION_TOKENS = 12  # fewer new tokens after the last span are not taken for a question
CLAUSE_TOKENS = 12  # the window in which a text's overlap with the spans is counted
MIN_UNMARKED_OVERLAP = 3  # the overlap that a question needs if it has no question mark
CONTEXT_TOKENS = 64  # so many tokens before a span are compared with those that it was computed after
MIN_REARRANGED_TOKENS = 32  # a span is in another context if so many distinct tokens differ there
ECHO_TOKENS = 10  # a changed word, and the tokens after it that take it in
SPAN_END_SLACK = 3  # a span does not always stop at the same token
_CLAUSE_ENDS = tuple(".,;:!?\n\u3002\uff0c\uff1b\uff1a\uff01\uff1f")
_QUESTION_MARKS = "?\uff1f\u061f"


class Lexicon:
    """Classifies tokens by their text."""

    def __init__(self, tokenizer: Any) -> None:
        self._text = functools.cache(lambda token: tokenizer.decode([token]) if token < len(tokenizer) else "")

    def ends_clause(self, token: int) -> bool:
        """Return whether a token ends in punctuation or a line break."""
        return bool(self._text(token).rstrip(" ").endswith(_CLAUSE_ENDS))

    def has_question_mark(self, token: int) -> bool:
        return any(mark in self._text(token) for mark in _QUESTION_MARKS)

    def is_word(self, token: int) -> bool:
        """Return whether a token can tell topics apart: it is not common, punctuation, a digit or one Latin letter."""
        if token < COMMON_TOKENS:
            return False
        text = self._text(token)
        return not text or sum(1 if char.isascii() else 2 for char in text if char.isalpha()) > 1


class NewText(NamedTuple):
    """What the text around a prompt's moved spans shows."""

    ends_in_question: bool  # so its attention can say what matters in the spans
    is_rearranged: bool  # a span follows quite different text from what it was computed after
    echoes: Ints  # moved positions that repeat a word which was added or removed before them, the rarest word first


def read_new_text(tokens: Tokens, cached: int, spans: Sequence[Span], known_ending: int, lexicon: Lexicon) -> NewText:
    """Compare each span's context with the one that it was computed in, and look for a question after the last.

    The first `cached` tokens are an exact prefix, and an earlier prompt has ended in the same `known_ending` tokens.
    """
    text = np.array(tokens, dtype=np.int32)
    is_moved = np.zeros(len(tokens), dtype=np.bool_)
    changed_at: dict[int, int] = {}  # for each changed word, the start of the first span after the change
    gaps: list[Tokens] = []  # the new text before each span
    is_rearranged = False
    previous_stop = cached
    for span in spans:
        is_moved[span.start : span.stop] = True
        gap = tokens[max(previous_stop, span.start - CONTEXT_TOKENS) : span.start]
        old_context = _cached_context(span)
        new_context = tokens[max(0, span.start - 2 * CONTEXT_TOKENS) : span.start]
        removed = set(old_context[-CONTEXT_TOKENS:]).difference(new_context)
        added = set(new_context[-CONTEXT_TOKENS:]).difference(old_context)
        is_rearranged |= not span.is_after_moved and len(removed) + len(added) >= MIN_REARRANGED_TOKENS
        for word in filter(lexicon.is_word, removed | added.intersection(gap)):
            changed_at.setdefault(word, span.start)
        gaps.append(gap)
        previous_stop = span.stop

    ending = tokens[previous_stop:]
    is_template = known_ending + SPAN_END_SLACK >= min(len(ending), ENDING_TOKENS)
    if is_template:  # the question may have been asked before too, and be in the prefix
        gaps[0] = tokens[max(0, spans[0].start - CONTEXT_TOKENS) : spans[0].start]
    ends_in_question = len(ending) >= MIN_QUESTION_TOKENS and _is_question(
        ending[-ENDING_TOKENS:], gaps, text[is_moved], is_template, lexicon
    )
    return NewText(ends_in_question, is_rearranged, _echoes(text, is_moved, changed_at))


def _cached_context(span: Span) -> Tokens:
    """Return the last tokens that stood before a span where it was computed."""
    chunk, _, low, _ = next(span.pieces())
    context = chunk.tokens[:low]
    while len(context) < 2 * CONTEXT_TOKENS and chunk.parent:
        chunk = chunk.parent
        context = chunk.tokens + context
    return tokens_of(context[-2 * CONTEXT_TOKENS :])


def _is_question(ending: Tokens, gaps: Sequence[Tokens], moved: Ints, is_template: bool, lexicon: Lexicon) -> bool:
    """Return whether the question is the ending, and not earlier new text. A question shares words with its subject."""
    if moved.max() < COMMON_TOKENS:  # there are no words to go by
        return True
    ending_has_mark = any(map(lexicon.has_question_mark, ending))
    gap_has_mark = any(lexicon.has_question_mark(token) for gap in gaps for token in gap)
    if gap_has_mark and not ending_has_mark:
        return False
    known = {*moved.tolist(), *itertools.pairwise(moved.tolist())}
    overlap = _overlap(ending, known, lexicon)
    if ending_has_mark and not (gap_has_mark or is_template):
        return overlap > 0
    known -= {*ending, *itertools.pairwise(ending)}  # a question may stand in both places
    min_overlap = 1 if ending_has_mark else MIN_UNMARKED_OVERLAP
    return overlap >= min_overlap and all(_overlap(gap, known, lexicon) < overlap for gap in gaps)


def _overlap(text: Tokens, known: Set[object], lexicon: Lexicon) -> int:
    """Return the most that one clause of a text shares with the spans, in words and in token pairs with a word."""
    words = [token in known and lexicon.is_word(token) for token in text]
    pairs = [pair in known and any(map(lexicon.is_word, pair)) for pair in itertools.pairwise(text)]
    clauses = (slice(start, start + CLAUSE_TOKENS) for start in range(len(text)))
    return max((sum(words[clause]) + sum(pairs[clause]) for clause in clauses), default=0)


def _echoes(text: Ints, is_moved: NDArray[np.bool_], changed_at: dict[int, int]) -> Ints:
    repeats = np.flatnonzero(is_moved & np.isin(text, list(changed_at)))
    repeats = repeats[repeats >= [changed_at[word] for word in text[repeats].tolist()]]
    _, word_numbers, counts = np.unique(text[repeats], return_inverse=True, return_counts=True)
    rarest_first = repeats[np.argsort(counts[word_numbers], kind="stable")]
    echoes = (rarest_first[:, None] + np.arange(ECHO_TOKENS)).ravel()
    echoes = echoes[is_moved[np.minimum(echoes, len(text) - 1)]]  # the last token is never moved
    return np.array(list(dict.fromkeys(echoes.tolist())), dtype=np.int32)
