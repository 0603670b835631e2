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
    """Thinking is a block at the answer's start. Unless it `separates`, that is given as text, with its marks."""

    def __init__(
        self, spelling: Spelling, parser: Parser, marks: Marks, is_open: bool, separates: bool, most_calls: int | None
    ) -> None:
        self._spelling, self._parser, self._marks, self._separates = spelling, parser, marks, separates
        self._thinking, self._may_open, self._most_calls = is_open, not is_open, most_calls
        self._restored, self._held, self._strips, self._label = {*parser.MARKS, *marks[:2]}, "", is_open, ""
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
        (opening, closing, label), self._held = self._marks, self._held + text
        if self._may_open:
            if opening.startswith(start := self._held.lstrip()) and start != opening and not last:
                return
            self._may_open = False
            if start.startswith(opening):
                yield self._shown(self._held[: len(self._held) - len(start)], opening)
                self._thinking, self._strips, self._held, self._label = True, True, start[len(opening) :], label
        if self._thinking:
            thought, closed, rest = self._held.partition(closing)
            if not (closed or last):
                if self._label.startswith(thought):
                    return
                sure = thought[: len(thought) - partial_mark(thought, closing)].rstrip()
                thought, rest = sure, thought[len(sure) :]
            thought, self._label, self._held = (
                thought.removeprefix(self._label),
                self._label if not thought else "",
                rest,
            )
            if not self._separates:
                yield self._shown(thought, closed)
            elif thought := (thought.lstrip() if self._strips else thought).rstrip():
                self._strips = False
                yield Thought(thought)
            if not closed:
                return
            self._thinking, self._strips, self._restored = False, True, set(self._parser.MARKS)
        text, self._held = self._held.lstrip() if self._strips and self._separates else self._held, ""
        self._strips &= not text
        yield from self._parser.feed(text, last)

    def _shown(self, text: str, mark: str) -> str:
        """Text and a mark, where thinking is not set apart. A special token is not shown."""
        return text + ("" if mark in self._spelling.special.values() else mark) if not self._separates else ""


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
                yield call or self._held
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
