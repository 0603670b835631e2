"""Limits an answer to the tools that `tool_choice` allows. All tools stay in the prompt, so its prefix stays cached."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from kvboost_triton import Piece
from kvboost_triton.server import openai_schema
from kvboost_triton.server.errors import ApiError, encode
from kvboost_triton.tool_parsers.answers import Part, Reader


def allowed_names(body: openai_schema.Chat) -> frozenset[str] | None:
    """Return the names of the tools that may be called, or None if the request does not limit them."""
    if isinstance(body.tool_choice, openai_schema.AllowedToolsChoice):
        return frozenset(tool.function.name for tool in body.tool_choice.allowed_tools.tools)
    return frozenset() if body.tool_choice == "none" else None


def with_allowed_tools(body: openai_schema.Chat) -> openai_schema.Chat:
    """Return a copy of a body with `allowed_tools` that offers only those tools. Any other body stays as it is."""
    if not isinstance(body.tool_choice, openai_schema.AllowedToolsChoice):
        return body
    names = allowed_names(body) or frozenset()
    tools = [tool for tool in body.tools or () if tool.function.name in names]
    if unknown := names.difference(tool.function.name for tool in tools):
        raise ApiError(400, f"tool_choice allows {min(unknown):.200}, which is not among the tools", "tool_choice")
    return body.model_copy(update={"tools": tools, "tool_choice": body.tool_choice.allowed_tools.mode})


class RestrictedReader:
    """Wraps a reader, and turns a call of a tool that is not allowed into text, since an agent would run it."""

    def __init__(self, reader: Reader, allowed: Collection[str], max_calls: int | None) -> None:
        self._calls_left = math.inf if max_calls is None else max_calls
        self._reader = reader
        self._allowed = allowed

    def read(self, piece: Piece | None) -> Iterator[Part]:
        for part in self._reader.read(piece):
            if not isinstance(part, dict):
                yield part
            elif part["function"]["name"] not in self._allowed:
                name = encode(part["function"]["name"]).decode()
                yield f'{{"name": {name}, "arguments": {part["function"]["arguments"]}}}'
            elif self._calls_left:
                self._calls_left -= 1
                yield part
