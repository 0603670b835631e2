"""Lets a plain top-down reader run on a text that comes in pieces.

The reader is a generator, which pauses when it needs more text. A scanner keeps no more unread text than the start of
one mark. So a piece costs time in proportion to its own length, whatever came before it. Only to recover from a missing
mark does a scanner go back, and only a few times.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Generator
from typing import Any, TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

_SPACE = re.compile(r"\s*")

MAX_RETURNS = 4  # calls of go_back in one text, which keeps the work linear
MAX_TAGS_READ_AGAIN = 4000  # in all of those, since one piece pays for them


@functools.cache
def _first_characters(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(mark[0]) for mark in marks if mark) or "(?!)")


class Scanner:
    """Holds a position in a text. Of several marks that match, the first counts. An empty mark matches nothing."""

    def __init__(self, read: Callable[[Scanner], Reading[None]]) -> None:
        self.is_cut_off = True  # unless it is known that the model itself ended the text
        self._text = ""
        self._at = 0
        self._is_complete = False
        self._taken: list[str] = []
        self._output: list[Any] = []
        self.returns_left = MAX_RETURNS
        self._tags_left = MAX_TAGS_READ_AGAIN
        self._reading = read(self)

    def feed(self, text: str, last: bool) -> list[Any]:
        """Run the reader as far as this piece lets it, and return what it has emitted."""
        self._text = self._text[self._at :] + text
        self._at = 0
        self._is_complete = last
        next(self._reading, None)
        output = self._output
        self._output = []
        return output

    def emit(self, part: Any) -> None:
        if part:
            self._output.append(part)

    @property
    def position(self) -> int:
        """Return the current position, for `between`. It is valid until the next `release`."""
        return len(self._taken)

    def between(self, start: int, stop: int) -> str:
        return "".join(self._taken[start:stop])

    def release(self) -> str:
        """Return all that was taken since the last release."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def go_back(self, length: int) -> bool:
        """Put back the last characters taken, if the limits allow it. Earlier positions no longer hold."""
        taken = self.between(0, self.position)
        kept = len(taken) - length
        tag_count = taken.count("<", kept)
        if not self.returns_left or tag_count > self._tags_left:
            return False
        self.returns_left -= 1
        self._tags_left -= tag_count
        self._taken = [taken[:kept]]
        self._text = taken[kept:] + self._text[self._at :]
        self._at = 0
        return True

    def next_character(self) -> Reading[str]:
        """Return the next character without taking it. It is empty at the text's end."""
        while self._at == len(self._text) and not self._is_complete:
            yield
        return self._text[self._at : self._at + 1]

    def take_character(self) -> Reading[str]:
        character = yield from self.next_character()
        return self._advance(self._at + len(character))

    def peek(self, *marks: str) -> Reading[str]:
        """Return the mark that comes next without taking it, or an empty string."""
        for mark in marks:
            while self._may_become(mark):
                yield
            if mark and self._text.startswith(mark, self._at):
                return mark
        return ""

    def take(self, *marks: str) -> Reading[str]:
        """Take the mark that comes next, if one does."""
        mark = yield from self.peek(*marks)
        return self._advance(self._at + len(mark))

    def take_run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take a run of characters. The pattern is one class of them, with a star."""
        start = self.position
        while True:
            if found := characters.match(self._text, self._at):
                self._advance(found.end())
            if self._at < len(self._text) or self._is_complete:
                return self.between(start, self.position)
            yield

    def take_space(self) -> Reading[str]:
        return self.take_run(_SPACE)

    def take_until(
        self, *marks: str, sink: Callable[[str], None] | None = None, are_tokens: bool = False
    ) -> Reading[str]:
        """Take the text before the next mark, and return that mark, which is not taken. It is empty at the text's end.

        With a `sink`, the text is released to it as it comes. Marks that `are_tokens` count only within one piece.
        """
        first_characters = _first_characters(marks)
        while True:
            found = first_characters.search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if sink and self._taken:
                sink(self.release())
            if found:
                mark = self._match(marks) if are_tokens else (yield from self.peek(*marks))
                if mark:
                    return mark
                self._advance(self._at + 1)
            elif self._is_complete:
                return ""
            else:
                yield

    def _match(self, marks: tuple[str, ...]) -> str:
        return next((mark for mark in marks if mark and self._text.startswith(mark, self._at)), "")

    def _may_become(self, mark: str) -> bool:
        is_short = len(self._text) - self._at < len(mark)
        return is_short and not self._is_complete and mark.startswith(self._text[self._at :])

    def _advance(self, stop: int) -> str:
        text = self._text[self._at : stop]
        self._at = stop
        if text:
            self._taken.append(text)
        return text
