"""Follows an answer through its grammars, and computes which tokens may come next.

It runs in the scheduler's thread.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvboost_triton.batch import Ints
from kvboost_triton.results import GrammarFailed
from kvboost_triton.text import lark
from kvboost_triton.text.reasoning import HARMONY, Marks

TAIL_CHARS = 256  # characters in which a pattern is looked for
# In seconds of CPU time: what a request's masks may take on average, and by how much they may run ahead of that.
MASK_SECONDS = 0.003
MASK_SECONDS_PER_TOKEN = 5e-8  # of the vocabulary, if that comes to more
BURST_SECONDS = 0.25
# Thinking is parsed from its first call after each call that closes, at up to 15 ms a KiB, while other requests wait.
MAX_DRAFT_BYTES = 4 << 10
MAX_PARSED_BYTES = 16 << 10  # over all of one answer's parses
_MAX_COUNTED_SECONDS = 0.05  # of one mask. llguidance's own limits are lower, so more is a pause to collect garbage


def bits(tokens: Collection[int], size: int) -> Ints:
    """Return a bitmask over a vocabulary of `size`, packed in int32, in which these tokens are set."""
    flags = np.zeros(-(-size // 32) * 32, np.bool_)
    flags[[token for token in tokens if token < size]] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


class Matchers(NamedTuple):
    """Holds a grammar at its start, and a weaker one that takes over if it fails. Only copies are advanced."""

    first: Any
    fallback: Any = None


class MaskBudget:
    """Limits the CPU time of one request's masks, over all its sequences. Every other request waits for them."""

    def __init__(self, vocabulary_size: int) -> None:
        self._per_mask = max(MASK_SECONDS, MASK_SECONDS_PER_TOKEN * vocabulary_size)
        self._left = BURST_SECONDS

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def count(self, seconds: float) -> None:
        self._left = min(self._left + self._per_mask - min(seconds, _MAX_COUNTED_SECONDS), BURST_SECONDS)


class DraftForm(NamedTuple):
    """Describes how a model writes tool calls in its thinking. They count if it ends its turn right after them."""

    opening: str
    endings: tuple[str, ...]
    last_calls: Callable[[str], list[str]]  # those that a text ends in, each as the answer's grammar would have it


class _Draft(NamedTuple):
    """Holds the thinking from where its first tool call opens."""

    data: bytes = b""  # not text, since a token may hold a part of a character
    parsed_bytes: int = 0
    is_answer: bool = False  # it ends in calls that the answer's grammar allows


class CompiledGuide(NamedTuple):
    """Holds the compiled grammars and the time budgets, which the sequences of one request share."""

    vocabulary: Any
    answer: Matchers | None
    calls: Sequence[tuple[re.Pattern[str], Mapping[str, Matchers]]]  # as in `Guide`
    budget: MaskBudget
    fallback_budget: MaskBudget
    draft_form: DraftForm | None = None


class _GrammarRun:
    """Matches a text against one grammar, token by token."""

    def __init__(self, matchers: Matchers, tokens: Sequence[int] = (), is_fallback: bool = False) -> None:
        self.matcher = matchers.first.deep_copy()
        self.is_fallback = is_fallback
        self._fallback = matchers.fallback
        self._tokens = list(tokens)

    def copy(self) -> _GrammarRun:
        return _GrammarRun(Matchers(self.matcher, self._fallback), self._tokens, self.is_fallback)

    def consume(self, token: int) -> bool:
        """Take a token, and return whether it is allowed."""
        if self.matcher.is_stopped() or not self.matcher.try_consume_tokens([token]):
            return self.matcher.is_error() and self.fall_back() and self.consume(token)
        if self._fallback:
            self._tokens.append(token)
        if self.matcher.is_error():
            self.fall_back()
        return True

    def fall_back(self) -> bool:
        """Go on with the weaker grammar, and return whether there is one."""
        if not self._fallback:
            return False
        self.matcher = self._fallback.deep_copy()
        self.matcher.consume_tokens(self._tokens)
        self.is_fallback = True
        self._fallback = None
        return True


class _State(NamedTuple):
    run: _GrammarRun | None = None  # of the grammar that applies now
    thinking: bool = False
    tail: str = ""
    opener: int | None = None  # the token with which the model may yet begin to think
    needs_answer: bool = False  # the answer may not end, since no grammar has been completed
    draft: _Draft = _Draft()


class Constraint:
    """Tracks one answer's state in its grammars. `ends` are the tokens that end it, and `opener` begins thinking."""

    def __init__(
        self,
        guide: CompiledGuide,
        size: int,
        ends: Collection[int],
        marks: Marks | None,
        is_open: bool,
        opener: int | None,
    ) -> None:
        self._guide = guide
        self._size = size
        self._marks = marks
        self._answer = _GrammarRun(guide.answer) if guide.answer else None
        self._ends = bits(ends, size)
        self._all = ~bits([guide.vocabulary.eos_token], size)
        self._state = _State(None if is_open else self._answer, is_open, "", opener, self._answer is not None)

    @property
    def is_complete(self) -> bool:
        run = self._state.run
        return run is not None and run is self._answer and run.matcher.stop_reason() == "NoExtension"

    def advance(self, token: int) -> None:
        self._state = self._after(self._state, token) or self._state

    def mask(self, drafted: Sequence[int] = ()) -> Ints | None:
        """Return the bitmask of the tokens that may follow these draft tokens, or None if all may.

        Raises `GrammarFailed` if the grammar cannot go on.
        """
        state = self._state
        if state.run:
            self._keep_to_budget(state.run)
            if drafted:
                state = state._replace(run=state.run.copy())
        for token in drafted:
            after = self._after(state, token, is_draft=True)
            if not after:
                return None  # the draft will be rejected before this position
            state = after
        if not state.run:
            return self._all & ~self._ends if state.needs_answer and not state.draft.is_answer else None
        allowed = self._grammar_mask(state.run) & self._all & ~self._ends
        if state.opener is not None:
            allowed |= bits([state.opener], self._size)
        if state.run.matcher.is_accepting():
            return allowed | self._ends if (allowed | self._ends).any() else None
        if not allowed.any():
            raise GrammarFailed("the answer's grammar allows only tokens that are among stop_token_ids")
        return allowed

    def _keep_to_budget(self, run: _GrammarRun) -> None:
        """End a grammar whose masks have taken too long. Its fallback gets a budget of its own."""
        budget = self._budget_of(run)
        if budget.is_spent and not run.fall_back():
            raise GrammarFailed(
                "the answer's grammar takes too long at each token. Simplify its patterns or its alternatives"
            )

    def _budget_of(self, run: _GrammarRun) -> MaskBudget:
        return self._guide.fallback_budget if run.is_fallback else self._guide.budget

    def _grammar_mask(self, run: _GrammarRun) -> Ints:
        started = time.thread_time()
        mask = run.matcher.compute_bitmask()
        self._budget_of(run).count(time.thread_time() - started)
        if not run.matcher.is_error():
            return np.frombuffer(mask, np.int32)[: len(self._all)]
        if run.fall_back():
            return self._grammar_mask(run)
        raise GrammarFailed(f"the answer's grammar has failed: {lark.cause(run.matcher)}")

    def _after(self, state: _State, token: int, is_draft: bool = False) -> _State | None:
        """Return the state after a token, or None if the token is not allowed."""
        if token == state.opener:
            return _State(thinking=True, needs_answer=state.needs_answer)
        if state.run:
            if not state.run.consume(token):
                return None
            matcher = state.run.matcher
            is_call_over = state.tail != "" and matcher.is_stopped() and not matcher.is_error()
            return _State() if is_call_over else state._replace(opener=None)
        tail = (state.tail + self._guide.vocabulary.decode_str([token]))[-TAIL_CHARS:]
        if state.thinking and self._marks and re.search(self._marks.answer_start, tail):
            return _State(
                self._answer.copy() if is_draft and self._answer else self._answer, needs_answer=state.needs_answer
            )
        if not state.thinking or self._marks is HARMONY:
            for pattern, by_name in self._guide.calls:
                found = pattern.search(tail)
                matchers = by_name.get(found.groupdict().get("name", "")) if found else None
                if matchers:
                    return _State(_GrammarRun(matchers), tail=tail)  # a tail tells a call from the answer
        return state._replace(tail=tail, opener=None, draft=self._draft_after(state.draft, token, tail))

    def _draft_after(self, draft: _Draft, token: int, tail: str) -> _Draft:
        """Add a token to the thinking, and note whether that now ends in calls that can stand for the answer."""
        form = self._guide.draft_form
        if not form:
            return draft
        if not draft.data:
            _, opening, rest = tail.partition(form.opening)
            return _Draft((opening + rest).encode())
        if len(draft.data) > MAX_DRAFT_BYTES or draft.parsed_bytes > MAX_PARSED_BYTES:
            return draft._replace(is_answer=False)
        added = self._guide.vocabulary.decode_bytes([token])
        data = draft.data + added
        if added.isspace():
            return draft._replace(data=data)
        text = data.decode(errors="replace")
        if not text.rstrip().endswith(form.endings):
            return _Draft(data, draft.parsed_bytes)
        calls = form.last_calls(text)
        return _Draft(data, draft.parsed_bytes + len(data), bool(calls) and all(map(self._is_answer, calls)))

    def _is_answer(self, text: str) -> bool:
        """Return whether a text keeps to all that is strict in the answer's grammar."""
        assert self._guide.answer
        matcher = (self._guide.answer.fallback or self._guide.answer.first).deep_copy()
        tokens = self._guide.vocabulary.tokenize_str(text)
        return bool(matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting())
