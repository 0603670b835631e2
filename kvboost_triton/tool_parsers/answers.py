"""Splits an answer into thinking, text and tool calls, as its tokens come."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from kvboost_triton.results import Piece
from kvboost_triton.text.detokenizer import Spelling
from kvboost_triton.text.reasoning import (
    CHANNEL_MARKS,
    HARMONY,
    HEADER_STARTS,
    MESSAGE_ENDS,
    Marks,
    Thought,
    recipient_of,
    split_header,
    thinking_header,
)
from kvboost_triton.tool_parsers.calls import Call, CallBuilder, Markup, Segment, Tools
from kvboost_triton.tool_parsers.channels import read_message
from kvboost_triton.tool_parsers.drafts import TrailingCalls
from kvboost_triton.tool_parsers.parser import Parser, SpaceTrimmer
from kvboost_triton.tool_parsers.scanner import Reading, Scanner

Part = str | Thought | Call


class Reader:
    """Reads one answer. Thinking is a block at its start, or anywhere if a special token opens it.

    Without `separates_thinking`, thinking is given as text, with its marks. `is_open` says whether the prompt has
    opened the thinking.
    """

    def __init__(
        self,
        spelling: Spelling,
        parser: Parser,
        marks: Marks,
        is_open: bool,
        separates_thinking: bool,
        max_calls: int | None,
    ) -> None:
        self._spelling = spelling
        self._parser = parser
        self._marks = marks
        self._is_open = is_open
        self._separates_thinking = separates_thinking
        self._max_calls = max_calls
        self._marks_as_text = {*parser.MARKS, marks.open, marks.close}
        self._special_marks = {marks.open, marks.close}.intersection(spelling.special.values())
        self._scanner = Scanner(self._read)
        self._has_ended_turn = False
        self.call_count = 0

    def read(self, piece: Piece | None) -> Iterator[Part]:
        """Yield the parts that a piece completes.

        None ends the answer. That counts as cut off unless its last token is a special one, as a turn's end is.
        """
        text = piece.text if piece else ""
        if piece is None:
            self._scanner.is_cut_off = not self._has_ended_turn
            self._parser.is_cut_off = not self._has_ended_turn
        elif piece.token is not None:
            name = self._spelling.special.get(piece.token)
            self._has_ended_turn = name is not None and name not in self._marks_as_text
            if name in self._marks_as_text:  # the detokenizer gives no text for a special token
                text += name
        for part in _joined(self._scanner.feed(text, piece is None)):
            if not isinstance(part, dict):
                yield part
            elif self.call_count != self._max_calls:
                self.call_count += 1
                yield part

    def _read(self, scanner: Scanner) -> Reading[None]:
        last_calls: list[Segment] = []
        if self._is_open:
            last_calls = yield from self._read_thinking(scanner)
        else:
            yield from scanner.take_space()
            if (yield from scanner.peek(self._marks.open)):
                last_calls = yield from self._open_thinking(scanner)
        while mark := (yield from scanner.take_until(*sorted(self._special_marks), sink=self._answer, are_tokens=True)):
            if mark == self._marks.open:
                last_calls = yield from self._open_thinking(scanner)
            else:
                yield from scanner.take(mark)
                scanner.release()
        self._answer("", last=True)
        for segment in last_calls:
            if isinstance(segment, Markup):
                scanner.emit(segment.call)

    def _open_thinking(self, scanner: Scanner) -> Reading[list[Segment]]:
        self._show(scanner.release())
        self._show((yield from scanner.take(self._marks.open)))
        yield from scanner.take(self._marks.label)
        scanner.release()
        return (yield from self._read_thinking(scanner))

    def _read_thinking(self, scanner: Scanner) -> Reading[list[Segment]]:
        """Read to the end of the thinking. If the model ends its turn there, return the calls that it wrote last."""
        segments = Scanner(self._parser.read_thinking)
        trailing = TrailingCalls()
        trimmer = SpaceTrimmer()

        def emit(text: str) -> None:
            if not self._separates_thinking:
                scanner.emit(text)
            elif thought := trimmer.add(text):
                scanner.emit(Thought(thought))

        def think(text: str, last: bool = False) -> None:
            emit("".join(map(trailing.add, segments.feed(text, last))))

        yield from self._drop_space(scanner)
        closing = yield from scanner.take_until(self._marks.close, sink=think)
        segments.is_cut_off = scanner.is_cut_off
        think("", last=True)
        if not closing and not scanner.is_cut_off:
            return trailing.as_calls()
        emit(trailing.as_text())
        self._show((yield from scanner.take(closing)))
        scanner.release()
        yield from self._drop_space(scanner)
        return []

    def _drop_space(self, scanner: Scanner) -> Reading[None]:
        """Drop the white space next to a mark, if thinking is separated. It belongs to neither side."""
        if self._separates_thinking:
            yield from scanner.take_space()
            scanner.release()

    def _show(self, text: str) -> None:
        """Pass on a mark or the space before it, where thinking is not set apart."""
        if not self._separates_thinking and text not in self._special_marks:
            self._scanner.emit(text)

    def _answer(self, text: str, last: bool = False) -> None:
        for part in self._parser.feed(text, last):
            self._scanner.emit(part)


class ChannelReader(Reader):
    """Reads an answer of gpt-oss or Muse: messages, each under a header that names its channel or recipient."""

    def __init__(
        self,
        spelling: Spelling,
        parser: Parser,
        tools: Tools,
        is_open: bool,
        max_calls: int | None,
        has_grammar: bool = False,
    ) -> None:
        super().__init__(spelling, parser, HARMONY, is_open, True, max_calls)
        self._thinking_header = thinking_header(has_grammar)
        self._marks_as_text = set(CHANNEL_MARKS)
        self._builder = CallBuilder(tools)
        self._has_grammar = has_grammar

    def _read(self, scanner: Scanner) -> Reading[None]:
        has_header = self._is_open
        while (yield from scanner.next_character()):
            header = ""
            early_text = ""
            if has_header:
                header, early_text = yield from self._read_header(scanner)
            yield from self._read_body(scanner, header, early_text)
            yield from scanner.take(*MESSAGE_ENDS)
            scanner.release()
            has_header = True
        self._answer("", last=True)

    def _read_header(self, scanner: Scanner) -> Reading[tuple[str, str]]:
        """Return a header and, if the model left out the mark that ends it, the message that it ran on into."""
        yield from scanner.take_until(HARMONY.close, *MESSAGE_ENDS, are_tokens=True)
        is_closed = yield from scanner.take(HARMONY.close)
        header = scanner.release()
        return (header, "") if is_closed else split_header(header)

    def _read_body(self, scanner: Scanner, header: str, early_text: str) -> Reading[None]:
        """Read to a message's end, or to the next header if the model left that out."""
        recipient = self._recipient(header)
        message = Scanner(functools.partial(read_message, recipient, self._builder)) if recipient else None
        is_thinking = bool(self._thinking_header.search(header)) and not recipient_of(header)

        def add(text: str, last: bool = False) -> None:
            if message:
                self._emit_segments(message.feed(text, last))
            elif text and is_thinking:
                scanner.emit(Thought(text))
            elif text:
                self._answer(text)

        add(early_text)
        mark = yield from scanner.take_until(*MESSAGE_ENDS, *HEADER_STARTS, sink=add, are_tokens=True)
        if message:
            message.is_cut_off = not mark and scanner.is_cut_off
        add("", last=True)

    def _recipient(self, header: str) -> str:
        """Return the function that a header calls. Under a grammar, other messages name theirs in the body."""
        name = recipient_of(header)
        tools = self._builder.tools
        if not tools or (self._has_grammar and name not in tools):
            return ""
        return name

    def _emit_segments(self, segments: list[Segment]) -> None:
        for segment in segments:
            if isinstance(segment, Markup):
                self._scanner.emit(segment.call)
            else:
                self._answer(segment)


def _joined(parts: Iterable[Part]) -> Iterator[Part]:
    """Join the texts that follow each other, and the thoughts, so that a token makes as few events as it can."""
    for kind, group in itertools.groupby(parts, type):
        run: list[Any] = list(group)
        if kind is str:
            yield "".join(run)
        elif kind is Thought:
            yield Thought("".join(thought.text for thought in run))
        else:
            yield from run
