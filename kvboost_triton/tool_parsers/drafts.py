"""Tells the calls that a model only drafts in its thinking from those that it makes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kvboost_triton.text.reasoning import THINK
from kvboost_triton.tool_parsers.calls import Markup, Segment, source_of
from kvboost_triton.tool_parsers.scanner import Reading, Scanner

_FENCE = "```"
_AFTER_A_WORD = re.compile(r"[^\w\n]")


class TrailingCalls:
    """Holds the calls at the end of thinking. They are made only if the model ends its turn there."""

    def __init__(self) -> None:
        self._held: list[Segment] = []

    def add(self, segment: Segment) -> str:
        """Return the text that is now known to be thinking."""
        if isinstance(segment, Markup) or (self._held and segment.isspace()):
            self._held.append(segment)
            return ""
        return self.as_text() + segment

    def as_text(self) -> str:
        """Return what is held as the text that the model wrote, and forget it."""
        return "".join(map(source_of, self.as_calls()))

    def as_calls(self) -> list[Segment]:
        """Return what is held as segments, and forget it."""
        held = self._held
        self._held = []
        return held


class DraftFilter:
    """Turns the calls inside a <think> block in the middle of an answer into text."""

    def __init__(self) -> None:
        self._scanner = Scanner(self._watch)
        self._held: list[Segment] = []  # from the first call in a block that is still open
        self._is_open = False
        self._is_mention = False  # the tag stands in a sentence like a word, so it opens nothing unless it is closed
        self._line_has_text = False

    def add(self, segment: Segment) -> Iterator[Segment]:
        has_closed = isinstance(segment, str) and self._scanner.feed(segment, False)
        if has_closed and self._held:
            yield "".join(map(source_of, self._held))
            self._held.clear()
        if self._held or (self._is_open and isinstance(segment, Markup)):
            self._held.append(segment)
        else:
            yield segment

    def finish(self, is_cut_off: bool) -> Iterator[Segment]:
        """Yield what is held of a block that was never closed."""
        if self._is_mention:
            yield from self._held
            return
        trailing = TrailingCalls()
        yield "".join(map(trailing.add, self._held))
        yield from [trailing.as_text()] if is_cut_off else trailing.as_calls()

    def _watch(self, scanner: Scanner) -> Reading[None]:
        """Follow the tags that are not quoted as code, and emit each closing one."""
        is_code = False
        marks = _FENCE, f"`{THINK.open}", THINK.open, THINK.close
        while mark := (yield from scanner.take_until(*marks, sink=self._note_line)):
            yield from scanner.take(mark)
            if mark == _FENCE:
                is_code = not is_code
            elif mark == THINK.close:
                self._is_open = False
                scanner.emit(mark)
            elif mark == THINK.open and not is_code:
                self._is_open = True
                self._is_mention = False
                following = yield from scanner.next_character()
                self._is_mention = self._line_has_text and bool(_AFTER_A_WORD.match(following))

    def _note_line(self, text: str) -> None:
        _, line_break, line = text.rpartition("\n")
        self._line_has_text = bool(line.strip()) or (self._line_has_text and not line_break)
