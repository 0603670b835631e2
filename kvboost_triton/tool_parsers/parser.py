"""Defines the base classes of the parsers, which split a model's output into text and tool calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from kvboost_triton.tool_parsers.calls import Call, CallBuilder, Segment, Tools
from kvboost_triton.tool_parsers.drafts import DraftFilter
from kvboost_triton.tool_parsers.scanner import Reading, Scanner


class SpaceTrimmer:
    """Holds back the white space at a text's end until more text follows."""

    def __init__(self) -> None:
        self._space: list[str] = []

    def add(self, text: str) -> str:
        """Return the text up to its last character that is not white space."""
        kept = text.rstrip()
        passed = self.release() + kept if kept else ""
        self._space.append(text[len(kept) :])
        return passed

    def release(self) -> str:
        space = "".join(self._space)
        self._space.clear()
        return space


class Parser:
    """Passes text through. Its subclasses hold back what may be a call, and give it as text if it is none."""

    MARKS: tuple[str, ...] = ()  # special tokens among these have to be fed as text
    PARALLEL = True
    body_starts: tuple[str, ...] = ()  # these open a call too, where a model leaves out the mark before them
    is_cut_off = True  # cleared before the last piece if the model has ended its turn itself

    def __init__(self, tools: Tools | None = None) -> None:
        self._builder = CallBuilder(tools or {})

    def feed(self, text: str, last: bool) -> Iterator[str | Call]:
        """Take the next piece of output, and yield the text and the calls that it completes."""
        yield text

    def read_thinking(self, scanner: Scanner) -> Reading[None]:
        """Emit thinking as segments, so that a reader can tell whether it ends in calls."""
        yield from scanner.take_until(sink=scanner.emit)


class CallParser(Parser):
    """Drops drafted calls and the white space around calls, from the segments that a subclass reads."""

    def __init__(self, tools: Tools | None = None) -> None:
        super().__init__(tools)
        self._scanner = Scanner(self._read)
        self._drafts = DraftFilter()
        self._trimmer = SpaceTrimmer()
        self._has_text = False
        self._follows_call = False

    def feed(self, text: str, last: bool) -> Iterator[str | Call]:
        self._scanner.is_cut_off = self.is_cut_off
        for segment in self._scanner.feed(text, last):
            yield from self._parts(self._drafts.add(segment))
        if last:
            yield from self._parts(self._drafts.finish(self.is_cut_off))
            if not self._follows_call:
                yield self._trimmer.release()

    def _read(self, scanner: Scanner) -> Reading[None]:
        """Emit all of the text, as segments."""
        raise NotImplementedError

    def _parts(self, segments: Iterable[Segment]) -> Iterator[str | Call]:
        """Yield the text and the calls of some segments. White space after a call is kept only between two texts."""
        for segment in segments:
            if not isinstance(segment, str):
                self._trimmer.release()
                self._follows_call = True
                if segment.call:
                    yield segment.call
            elif text := self._trimmer.add(segment):
                yield text.lstrip() if self._follows_call and not self._has_text else text
                self._has_text = True
                self._follows_call = False
