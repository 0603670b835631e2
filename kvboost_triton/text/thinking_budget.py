"""Ends a model's thinking after a number of tokens, by making it write the mark that closes it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvboost_triton.text.reasoning import HARMONY, Marks

_TAIL_CHARS = 64
# By the token that ends a message of gpt-oss or Muse: what opens its thinking, and what opens its answer.
_CHANNELS = {
    "<|end|>": ("<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"),
    "<|eom|>": ("to=self<|message|>", "<|start|>assistant to=user<|message|>"),
}


class _Thinking(NamedTuple):
    is_open: bool
    may_open: bool
    used: int = 0  # tokens of thinking so far
    tail: str = ""
    forced: tuple[int, ...] = ()  # the tokens that have to come next


class ThinkingBudget:
    """Counts one answer's thinking tokens. `is_open` says whether its prompt has opened the thinking."""

    def __init__(self, tokenizer: Any, marks: Marks, is_open: bool, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._has_channels = marks is HARMONY
        self._open = marks.open
        self._close = marks.close
        answer_header = ""
        if self._has_channels:
            self._close = "<|eom|>" if len(self._encode("<|eom|>")) == 1 else "<|end|>"
            self._open, answer_header = _CHANNELS[self._close]
        self._closing = self._encode(self._close)
        # A model that begins to think again when its budget is spent is sent straight on to its answer.
        self._closing_again = self._encode(self._close + answer_header)
        is_open = is_open and not self._has_channels  # where only a message's header is open
        self._state = _Thinking(is_open, not is_open, forced=self._closing if is_open and not max_tokens else ())

    def forced_token(self, drafted: Sequence[int] = ()) -> int | None:
        """Return the token that has to follow these, if one has to."""
        state = functools.reduce(self._after, drafted, self._state)
        return state.forced[0] if state.forced else None

    def advance(self, token: int) -> None:
        self._state = self._after(self._state, token)

    def _after(self, state: _Thinking, token: int) -> _Thinking:
        if not (state.is_open or state.may_open):
            return state
        closed = _Thinking(False, self._has_channels, state.used)
        if state.forced:
            return state._replace(forced=state.forced[1:]) if state.forced[1:] else closed
        text = state.tail + (self._tokenizer.decode([token]) if token < len(self._tokenizer) else "")
        state = state._replace(tail=text[-_TAIL_CHARS:])
        if state.is_open:
            if self._close in text:
                return closed
            used = state.used + 1
            return state._replace(used=used, forced=self._closing if used >= self._max_tokens else ())
        opens = text.endswith(self._open) if self._has_channels else text.lstrip().startswith(self._open)
        if opens:
            return state._replace(is_open=True, forced=self._closing_again if state.used >= self._max_tokens else ())
        return state._replace(may_open=self._has_channels or self._open.startswith(text.lstrip()))

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))
