"""What kind of text a token is."""

from __future__ import annotations

import functools
from typing import Any

COMMON_TOKENS = 1024  # a vocabulary begins with its commonest tokens, or with bytes and control tokens
_CLAUSE_ENDS = tuple(".,;:!?\n\u3002\uff0c\uff1b\uff1a\uff01\uff1f")
_QUESTION_MARKS = "?\uff1f\u061f"


class Lexicon:
    def __init__(self, tokenizer: Any) -> None:
        self._text = functools.cache(lambda token: tokenizer.decode([token]) if token < len(tokenizer) else "")

    def ends_clause(self, token: int) -> bool:
        """Whether it ends in punctuation or a line break."""
        return bool(self._text(token).rstrip(" ").endswith(_CLAUSE_ENDS))

    def has_question_mark(self, token: int) -> bool:
        return any(mark in self._text(token) for mark in _QUESTION_MARKS)

    def is_word(self, token: int) -> bool:
        """Whether it can tell one topic from another: it is not common, nor a mark, a digit or one Latin letter."""
        if token < COMMON_TOKENS:
            return False
        text = self._text(token)
        return not text or sum(1 if char.isascii() else 2 for char in text if char.isalpha()) > 1
