"""Tells an answer's thinking, text and tool calls apart, as its tokens come."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from kvboost_triton import Piece
from kvboost_triton.server.spelling import Spelling
from kvboost_triton.server.tools import Call, Parser, Tools, channel_call, partial_mark
from kvboost_triton.text.thinking import HARMONY, Marks

_ENDS = "<|end|>", "<|call|>", "<|return|>", "<|eom|>", "<|eot|>"
_CHANNEL_MARKS = (*HARMONY[:2], "<|start|>", "<|constrain|>", *_ENDS)


class Thought(NamedTuple):
    text: str


Part = str | Thought | Call


class Reader:
    """Thinking is a block at the answer's start, or anywhere if a special token opens it.

    Unless the reader `separates`, thinking is given as text, with its marks.
    """

    def __init__(
        self, spelling: Spelling, parser: Parser, marks: Marks, is_open: bool, separates: bool, most_calls: int | None
    ) -> None:
        self._spelling, self._parser, self._marks = spelling, parser, marks
        self._separates, self._most_calls = separates, most_calls
        self._restored = {*parser.MARKS, marks.open, marks.close}
        self._unshown = {marks.open, marks.close}.intersection(spelling.special.values())
        self._thinking, self._at_start = is_open, not is_open
        self._held = self._label = ""
        self._strips = is_open  # white space next to a mark belongs to neither thought nor answer
        self.call_count = 0

    def read(self, piece: Piece | None) -> Iterator[Part]:
        """None ends the answer."""
        text = piece.text if piece else ""
        if piece and (name := self._spelling.special.get(piece.token)) in self._restored:  # it has no text
            text += name
        for part in filter(None, self._split(text, piece is None)):
            if not isinstance(part, dict):
                yield part
            elif self.call_count != self._most_calls:
                self.call_count += 1
                yield part

    def _split(self, text: str, last: bool) -> Iterator[Part]:
        opening, self._held = self._marks.open, self._held + text
        if self._at_start:
            if opening.startswith(start := self._held.lstrip()) and start != opening and not last:
                return
            self._at_start = False
            if start.startswith(opening):
                space, _, self._held = self._held.partition(opening)
                yield from self._open(space)
        elif not self._thinking and opening in self._unshown and opening in self._held:
            before, _, self._held = self._held.partition(opening)
            yield from self._parser.feed(before, False)
            yield from self._open("")
        if self._thinking:
            yield from self._think(last)
        if not self._thinking:
            yield from self._answer(last)
        elif last:
            yield from self._parser.feed("", last)

    def _open(self, space: str) -> Iterator[Part]:
        self._thinking, self._strips, self._label = True, True, self._marks.label
        yield self._shown(space, self._marks.open)

    def _think(self, last: bool) -> Iterator[Part]:
        thought, closed, rest = self._held.partition(self._marks.close)
        if not (closed or last):
            if self._label.startswith(thought):
                return
            sure = thought[: len(thought) - partial_mark(thought, self._marks.close)].rstrip()
            thought, rest = sure, thought[len(sure) :]
        if thought:
            thought, self._label = thought.removeprefix(self._label), ""
        self._held = rest
        if not self._separates:
            yield self._shown(thought, closed)
        elif thought := (thought.lstrip() if self._strips else thought).rstrip():
            self._strips = False
            yield Thought(thought)
        if closed:
            self._thinking, self._strips = False, True

    def _answer(self, last: bool) -> Iterator[Part]:
        text, self._held = self._held, ""
        if self._marks.close in self._unshown:
            text = text.replace(self._marks.close, "")
        if self._strips and self._separates:
            text = text.lstrip()
        self._strips &= not text
        yield from self._parser.feed(text, last)

    def _shown(self, text: str, mark: str) -> str:
        """Text and a mark, where thinking is not set apart."""
        return "" if self._separates else text + ("" if mark in self._unshown else mark)


class ChannelReader(Reader):
    """gpt-oss and Muse write messages, each under a header that names its channel or whom it is for."""

    def __init__(
        self,
        spelling: Spelling,
        parser: Parser,
        tools: Tools,
        is_open: bool,
        most_calls: int | None,
        has_grammar: bool = False,
    ) -> None:
        super().__init__(spelling, parser, HARMONY, is_open, True, most_calls)
        # A grammar holds only the final message, so then a preamble counts as thinking.
        self._thoughts = re.compile(r"to=self\b|\|>analysis" + (r"|\|>commentary" if has_grammar else ""))
        self._restored, self._tools, self._header, self._in_header = set(_CHANNEL_MARKS), tools, "", is_open

    def _split(self, text: str, last: bool) -> Iterator[Part]:
        for piece in [*re.split(f"({'|'.join(map(re.escape, _CHANNEL_MARKS))})", text), *_ENDS[:1] * last]:
            called = re.search(r"to=(?!(?:self|user)[\s<])(?:functions\.)?([^\s<]+)", self._header)
            if piece in _ENDS:
                call = called and channel_call(called[1], self._held, self._tools)
                yield from [call] if call else self._parser.feed(self._held, False)
                self._header, self._held, self._in_header = "", "", True
            elif self._in_header:
                self._header, self._in_header = self._header + piece, piece != HARMONY.close
            elif called:
                self._held += piece
            elif self._thoughts.search(self._header):
                yield Thought(piece) if piece else ""
            else:
                yield from self._parser.feed(piece, False)
        yield from self._parser.feed("", last)
