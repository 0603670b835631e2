"""Defines tool calls, as a parser finds them and as the client gets them."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvboost_triton.tool_parsers import literals
from kvboost_triton.tool_parsers.values import SchemaTypes, typed

Call = dict[str, Any]
Tools = Mapping[str, Mapping[str, Any]]  # the schemas of their arguments, by name

_PLAUSIBLE_NAME = re.compile(r"\w[\w.:/-]{0,255}")
_CALL_KEYS = frozenset(["name", "type", "id", "arguments", "parameters"])


class NoCall(ValueError):
    """Raised when what was read is not a tool call, and so is text."""


class Markup(NamedTuple):
    """A call, or a mark around calls, with the text that the model wrote for it."""

    source: str
    call: Call | None = None


Segment = str | Markup


def source_of(segment: Segment) -> str:
    return segment if isinstance(segment, str) else segment.source


class CallBuilder:
    """Makes calls to a request's tools. A call to any other keeps its name, so that the client can refuse it."""

    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self._types: dict[str, SchemaTypes] = {}

    def types(self, name: str) -> SchemaTypes:
        """Return the types of a tool's arguments."""
        if name not in self._types:
            self._types[name] = SchemaTypes.of(self.tools.get(name, {}))
        return self._types[name]

    def call(self, name: Any, arguments: Any) -> Call:
        """Return a call in OpenAI's format, with its arguments typed by the schema, or raise NoCall."""
        if not isinstance(name, str) or not (name in self.tools or _PLAUSIBLE_NAME.fullmatch(name)):
            raise NoCall
        if not isinstance(arguments, dict):
            raise NoCall
        try:
            text = json.dumps(typed(arguments, self.types(name)), ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            raise NoCall from None
        text = text.encode(errors="backslashreplace").decode()  # half a surrogate pair stays a JSON escape
        function = {"name": name, "arguments": text}
        return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}

    def from_object(self, value: Any) -> Call:
        """Make a call from {"name": ..., "arguments": ...}. The arguments may be empty, or JSON in a string."""
        if not isinstance(value, dict) or value.keys() - _CALL_KEYS:
            raise NoCall
        name = value.get("name")
        arguments = value.get("arguments", value.get("parameters"))
        if isinstance(arguments, str) and arguments.strip():
            arguments = parse_or_refuse(arguments)
        if isinstance(name, literals.BareWord):
            name = name.text
        is_empty = arguments in (None, "", []) or arguments in map(literals.BareWord, ("", "None", "null"))
        return self.call(name, {} if is_empty else arguments)


def parse_or_refuse(text: str, as_keywords: bool = False) -> Any:
    """Parse a literal, or a Python call's named arguments, which a call cannot do without."""
    try:
        return literals.parse_keywords(text) if as_keywords else literals.parse(text)
    except ValueError:
        raise NoCall from None
