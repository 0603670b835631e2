"""Reads parameters whose values stand between tags, with no quotes and no escapes.

A value may quote tags, and a model may leave a closing tag out. Only what follows a tag tells these apart.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

from kvboost_triton.tool_parsers.calls import NoCall
from kvboost_triton.tool_parsers.scanner import Reading, Scanner
from kvboost_triton.tool_parsers.values import SchemaTypes, typed_text

_KEY_CHARACTER = r'[^<>"\n]'
_KEY = re.compile(_KEY_CHARACTER + "*")


class TagSet(NamedTuple):
    """Holds one style's tags. Those that it does not have are empty."""

    block_open: str
    block_close: str
    function_open: str
    function_close: str
    key_open: str
    key_close: str
    value_open: str
    value_close: str
    padding: str = ""  # the template puts this on either side of a value

    @property
    def after_a_value(self) -> tuple[str, ...]:
        return self.key_open, self.function_close, self.block_close, self.function_open, self.block_open


class TaggedArguments(NamedTuple):
    values: dict[str, Any]
    is_closed: bool  # by a closing tag. Otherwise the next call or the answer's end follows


class _PossibleEnd(NamedTuple):
    """A place where a call ends, unless its value turns out to be closed further on."""

    missing_tags: int
    value_stop: int
    call_stop: int


def read_arguments(scanner: Scanner, tags: TagSet, types: SchemaTypes) -> Reading[TaggedArguments]:
    """Read a call from after its name to its end."""
    values: dict[str, Any] = {}

    def add(key: str, text: str) -> None:
        values[key] = typed_text(text.removeprefix(tags.padding).removesuffix(tags.padding), types.of_property(key))

    yield from scanner.take_space()
    while (yield from scanner.take(tags.key_open)):
        key = yield from _read_key(scanner, tags)
        text, was_left_open = yield from _read_value(scanner, tags)
        if was_left_open:
            for own_key, own_text in _split_open_value(key, text, tags, types, set(values)):
                add(own_key, own_text)
            return TaggedArguments(values, True)
        add(key, text)
    if (yield from scanner.take(tags.function_close)) or (yield from scanner.peek(tags.block_close)):
        return TaggedArguments(values, True)
    if (yield from _call_ends_here(scanner, tags)):
        return TaggedArguments(values, False)
    raise NoCall


def _call_ends_here(scanner: Scanner, tags: TagSet) -> Reading[bool]:
    """Return whether another call or the end of the model's turn comes next."""
    if (yield from scanner.peek(tags.block_open, tags.function_open)):
        return True
    return not (yield from scanner.next_character()) and not scanner.is_cut_off


def _read_key(scanner: Scanner, tags: TagSet) -> Reading[str]:
    key = yield from scanner.take_run(_KEY)
    if not (yield from scanner.take(tags.key_close)):
        raise NoCall
    if tags.value_open:
        yield from scanner.take_space()
        if not (yield from scanner.take(tags.value_open)):
            raise NoCall
    return key.strip()


def _read_value(scanner: Scanner, tags: TagSet) -> Reading[tuple[str, bool]]:
    """Return a value's text, and whether it ran on to the call's end because a closing tag was left out."""
    closing_tags = {
        tags.value_open or tags.key_open: tags.value_close,
        tags.function_open: tags.function_close,
        tags.block_open: tags.block_close,
    }
    all_tags = (*closing_tags, *closing_tags.values())
    quoted = Counter[str]()  # how many of each closing tag belong to opening tags inside the value
    start = scanner.position
    after_value_close = None
    after_function_close = None  # where that tag directly follows the value's
    function_close_start = start
    possible_end = None
    while tag := (yield from scanner.take_until(*all_tags)):
        stop = scanner.position
        yield from scanner.take(tag)
        tag_stop = scanner.position
        yield from scanner.take_space()
        end = None
        if tag in closing_tags:
            quoted[closing_tags[tag]] += 1
        elif quoted[tag]:
            quoted[tag] -= 1
        elif tag == tags.value_close:
            if (yield from scanner.peek(*tags.after_a_value)) or not (yield from scanner.next_character()):
                return scanner.between(start, stop), False
            end = _PossibleEnd(2 if tags.function_close else 1, tag_stop, tag_stop)
        elif tag == tags.block_close and stop == after_function_close:
            return scanner.between(start, function_close_start), True
        elif not quoted[tags.function_close] and not quoted[tags.block_close]:
            if tag == tags.block_close and tags.function_close:
                if not (yield from scanner.next_character()) and not scanner.is_cut_off:
                    return scanner.between(start, stop), True
                end = _PossibleEnd(2, stop, stop)  # in mid-answer, the block's tag alone is a weak sign
            else:
                closes_block = tag == tags.block_close or (yield from scanner.take(tags.block_close))
                yield from scanner.take_space()
                if (closes_block and stop == after_value_close) or (yield from _call_ends_here(scanner, tags)):
                    return scanner.between(start, stop), True
                end = _PossibleEnd(1 if closes_block else 2, stop, stop if tag == tags.block_close else tag_stop)
        if end and not scanner.returns_left:
            return scanner.between(start, end.value_stop), True
        if end and (not possible_end or end.missing_tags <= possible_end.missing_tags):
            possible_end = end
        if tag == tags.value_close:
            after_value_close = scanner.position
        elif tag == tags.function_close and stop == after_value_close:
            function_close_start = stop
            after_function_close = scanner.position
    if possible_end and not scanner.is_cut_off:  # a value that is cut off might yet have been closed
        text = scanner.between(start, possible_end.value_stop)
        if scanner.go_back(len(scanner.between(possible_end.call_stop, scanner.position))):
            return text, True
    raise NoCall


def _split_open_value(key: str, text: str, tags: TagSet, types: SchemaTypes, given: set[str]) -> list[tuple[str, str]]:
    """Split a value that seemed to be left open at the parameters into which it ran on.

    A parameter that follows a closing tag always counts. Any other needs a tag to be missing, so it counts only if it
    is the tool's, comes nowhere else, and does not stand in a sentence or in a quoted call.
    """
    pattern = f"{re.escape(tags.key_open)}({_KEY_CHARACTER}++){re.escape(tags.key_close)}"
    if tags.value_open:
        pattern += rf"\s*+{re.escape(tags.value_open)}"
    heads = []
    previous_end = 0
    for found in re.finditer(pattern, text):
        before = text[previous_end : found.start()]
        heads.append((found, before, before.rstrip().endswith(tags.value_close)))
        previous_end = found.end()
    certain_keys = {found[1].strip() for found, _, follows_a_value in heads if follows_a_value}
    is_padded = bool(tags.padding) and text.startswith(tags.padding)
    pairs = []
    given = given | {key}
    start = 0
    for found, before, follows_a_value in heads:
        next_key = found[1].strip()
        is_wanted = next_key not in certain_keys and (next_key in types.properties or not types.properties)
        if next_key not in given and (follows_a_value or (is_wanted and not _is_quoted(before, tags, is_padded))):
            pairs.append((key, _without_closing_tag(text[start : found.start()], tags)))
            given.add(next_key)
            key = next_key
            start = found.end()
    return [*pairs, (key, _without_closing_tag(text[start:], tags))]


def _is_quoted(before: str, tags: TagSet, is_padded: bool) -> bool:
    """Judge a tag by the text before it. Where values have lines of their own, so have the tags."""
    if tags.function_open and tags.function_open in before.rpartition(tags.function_close)[2]:
        return True
    line = before.rpartition("\n")[2]
    return bool(line.strip()) and (is_padded or line.endswith((" ", "`")))


def _without_closing_tag(text: str, tags: TagSet) -> str:
    if text.rstrip().endswith(tags.value_close):
        return text.rstrip().removesuffix(tags.value_close)
    return text if tags.padding else text.removesuffix("\n")  # the line break that would have followed the tag
