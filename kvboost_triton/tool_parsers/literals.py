"""Parses values in JSON's, Python's and Gemma's spellings, and mixtures of them. Nothing is run."""

from __future__ import annotations

import codecs
import contextlib
import json
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from kvboost_triton.tool_parsers.scanner import Reading, Scanner

GEMMA_QUOTE = '<|"|>'  # what stands between two of these has no escapes

_QUOTES = GEMMA_QUOTE, '"""', "'''", '"', "'"
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_SPACE = re.compile(r"\s*+")
_STRING = re.compile(
    r"""<\|"\|>(?P<verbatim>.*?)<\|"\|>"""
    r"""|(?P<raw>r)?(?P<quote>"{3}|'{3}|"|')(?P<body>(?:[^"'\\]++|\\.|(?!(?P=quote))["'])*+)(?P=quote)""",
    re.S,
)
_ESCAPE = re.compile(r"""\\(?:[\\'"/abfnrtv\n]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
_BARE_VALUE = re.compile(r"""(?!')[^,{}\[\]()"\n]*+""")
_BARE_KEYS = {":": re.compile(r"""(?!')[^:,{}\[\]"\n]++"""), "=": re.compile(r"[\w.$@-]++")}
_AFTER_A_STRING = re.compile(r"\s*+(?:[,:}\]]|\Z)")
_NEXT_KEY = re.compile(r",\s*+([\w.$@-]++):")
_ENDS_IN_A_WORD = re.compile(r"(?:\w\w|[^\Wr])\Z")  # a lone r begins a raw string


@dataclass(frozen=True, slots=True)
class BareWord:
    """A value without quotes, whose type the schema decides. It is empty where the model left the value out."""

    text: str


_JSON = json.JSONDecoder(strict=False, parse_constant=BareWord)


def parse(text: str) -> Any:
    """Return the value that all of the text spells, or raise ValueError."""
    with contextlib.suppress(ValueError, RecursionError):
        return _JSON.decode(text)
    parser = _LiteralParser(text)
    return parser.whole(parser.value)


def parse_keywords(text: str) -> dict[str, Any]:
    """Return the arguments in `(key=value, ...)`, or raise ValueError."""
    parser = _LiteralParser(text)
    return parser.whole(lambda: parser.mapping("(", "="))


class _LiteralParser:
    """Parses by recursive descent. It never backtracks, and the first error ends the parse."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def whole(self, read: Callable[[], Any]) -> Any:
        try:
            value = read()
        except RecursionError:
            raise ValueError("the value is nested too deeply") from None
        if self._next():
            raise ValueError("text follows the value")
        return value

    def value(self) -> Any:
        opening = self._next()
        if opening == "{":
            return self.mapping(opening, ":")
        if opening in _CLOSING:
            return [self.value() for _ in self._items(opening)]
        string = self._string()
        return BareWord(self._bare(_BARE_VALUE)) if string is None else string

    def mapping(self, opening: str, separator: str) -> dict[str, Any]:
        pairs = {}
        for _ in self._items(opening):
            key = self._string()
            if key is None:
                key = self._bare(_BARE_KEYS[separator])
            self._expect(separator)
            pairs[key] = self.value()
        return pairs

    def _items(self, opening: str) -> Iterator[None]:
        """Take brackets and commas, and pause at each item for the caller to take it."""
        closing = _CLOSING[opening]
        self._expect(opening)
        while self._next() != closing:
            yield
            if self._next() != closing:
                self._expect(",")
        self._at += 1

    def _string(self) -> str | None:
        found = _STRING.match(self._text, self._at)
        if not found:
            return None
        self._at = found.end()
        if found["verbatim"] is not None:
            return found["verbatim"]
        if found["raw"] or "\\" not in found["body"]:
            return found["body"]
        if found["quote"] == '"':
            with contextlib.suppress(ValueError):
                return _JSON.decode(found[0])
        slash = "/" if found["quote"] == '"' else "\\/"  # only JSON has this escape
        return _ESCAPE.sub(
            lambda escape: slash if escape[0] == "\\/" else codecs.decode(escape[0], "unicode_escape"), found["body"]
        )

    def _bare(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        if not found:
            raise ValueError("a key or a value is missing")
        self._at = found.end()
        return found[0].rstrip()

    def _expect(self, character: str) -> None:
        if self._next() != character:
            raise ValueError(f"{character} is missing")
        self._at += 1

    def _next(self) -> str:
        """Skip white space, and return the character after it."""
        character = self._text[self._at : self._at + 1]
        if character.isspace() and (space := _SPACE.match(self._text, self._at)):
            self._at = space.end()
            return self._text[self._at : self._at + 1]
        return character


def find_open_gemma_string(text: str, is_cut_off: bool) -> int | None:
    """Return where the first string begins that has no closing quote, or that took the next one's opening quote."""
    stop = 0
    while (quote := text.find(GEMMA_QUOTE, stop)) >= 0:
        start = quote + len(GEMMA_QUOTE)
        closing = text.find(GEMMA_QUOTE, start)
        if closing < 0:
            return None if is_cut_off else start
        stop = closing + len(GEMMA_QUOTE)
        if not _AFTER_A_STRING.match(text, stop):
            return start
    return None


def close_gemma_string(before: str, rest: str, keys: Container[str]) -> str:
    """Put a missing quote before the last brackets. Return an empty text if the string may have ended earlier."""
    brackets = []
    for character in "".join(before.split(GEMMA_QUOTE)[::2]):
        if character in "{[":
            brackets.append(_CLOSING[character])
        elif brackets and character == brackets[-1]:
            brackets.pop()
    closing = "".join(reversed(brackets))
    rest = rest.rstrip()
    if GEMMA_QUOTE in rest or not rest.endswith(closing):
        return ""
    if any(key in keys or not keys or len(brackets) > 1 for key in _NEXT_KEY.findall(rest)):
        return ""
    return before + rest.removesuffix(closing) + GEMMA_QUOTE + closing


def take_bracketed(
    scanner: Scanner, closing_mark: str = "", stops: tuple[str, ...] = (), string_stops: tuple[str, ...] = ()
) -> Reading[str | None]:
    """Take the text from the bracket that comes next to its partner. Return None if it breaks off before that.

    It breaks off at one of the `stops` outside strings, or at one of the `string_stops` inside one. The `closing_mark`
    is a stop that may stand for the last bracket.
    """
    start = scanner.position
    opening = yield from scanner.take_character()
    closing = _CLOSING[opening]
    marks = (closing_mark, *stops, *_QUOTES, opening, closing)
    depth = 1
    while depth:
        run_start = scanner.position
        mark = yield from scanner.take_until(*marks)
        if mark and mark == closing_mark and depth == 1:
            return scanner.between(start, scanner.position) + closing
        if not mark or mark == closing_mark or mark in stops:
            return None
        is_apostrophe = mark == "'" and _ENDS_IN_A_WORD.search(scanner.between(run_start, scanner.position)[-2:])
        yield from scanner.take(mark)
        if mark == opening:
            depth += 1
        elif mark == closing:
            depth -= 1
        elif not is_apostrophe and not (yield from _take_string(scanner, mark, string_stops)):
            return None
    return scanner.between(start, scanner.position)


def _take_string(scanner: Scanner, quote: str, stops: tuple[str, ...]) -> Reading[bool]:
    """Take the rest of a string, and return whether it was closed."""
    marks: tuple[str, ...] = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    if quote == '"':
        marks += stops
    while (yield from scanner.take_until(*marks)) == "\\":
        yield from scanner.take_character()
        yield from scanner.take_character()
    return bool((yield from scanner.take(quote)))
