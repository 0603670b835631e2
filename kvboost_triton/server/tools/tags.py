"""Reads parameters whose values stand between tags, with no quotes and no escapes.

A value may quote tags, and a model may leave a closing tag out. Only what follows a tag tells these apart.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

from kvboost_triton.server.tools.calls import NoCall
from kvboost_triton.server.tools.scanner import Reading, Scanner
from kvboost_triton.server.tools.values import SchemaTypes, typed_text

_KEY_CHARACTER = r'[^<>"\n]'
_KEY = re.compile(_KEY_CHARACTER + "*")


class TagSet(NamedTuple):
    """One style's tags. Those that it does not have are empty."""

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
    while tag := (yield from scanner.take_until(*all_tags)):
        stop = scanner.position
        yield from scanner.take(tag)
        yield from scanner.take_space()
        if tag in closing_tags:
            quoted[closing_tags[tag]] += 1
        elif quoted[tag]:
            quoted[tag] -= 1
        elif tag == tags.value_close:
            if (yield from scanner.peek(*tags.after_a_value)) or not (yield from scanner.next_character()):
                return scanner.between(start, stop), False
        elif not quoted[tags.function_close] and not quoted[tags.block_close]:
            if tags.function_close not in (tag, "") and (yield from scanner.next_character()):
                continue  # in mid-answer, the block's tag alone is too weak a sign
            closes_block = tag == tags.block_close or (yield from scanner.take(tags.block_close))
            yield from scanner.take_space()
            if (closes_block and stop == after_value_close) or (yield from _call_ends_here(scanner, tags)):
                return scanner.between(start, stop), True
        if tag == tags.value_close:
            after_value_close = scanner.position
    raise NoCall


def _split_open_value(key: str, text: str, tags: TagSet, types: SchemaTypes, given: set[str]) -> list[tuple[str, str]]:
    """Split a value that was left open at the parameters into which it ran on."""
    head = f"{re.escape(tags.key_open)}({_KEY_CHARACTER}++){re.escape(tags.key_close)}"
    if tags.value_open:
        head += rf"\s*+{re.escape(tags.value_open)}"
    pairs = []
    given = given | {key}
    start = 0
    previous_end = 0
    for found in re.finditer(head, text):
        next_key = found[1].strip()
        follows_a_value = text[previous_end : found.start()].rstrip().endswith(tags.value_close)
        previous_end = found.end()
        if next_key not in given and (next_key in types.properties or not types.properties or follows_a_value):
            pairs.append((key, _without_closing_tag(text[start : found.start()], tags)))
            given.add(next_key)
            key = next_key
            start = found.end()
    return [*pairs, (key, _without_closing_tag(text[start:], tags))]


def _without_closing_tag(text: str, tags: TagSet) -> str:
    if text.rstrip().endswith(tags.value_close):
        return text.rstrip().removesuffix(tags.value_close)
    return text if tags.padding else text.removesuffix("\n")  # the line break that would have followed the tag
