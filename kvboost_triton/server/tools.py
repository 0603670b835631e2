"""Finds tool calls in a model's text as it comes."""

from __future__ import annotations

import json
import uuid
from collections.abc import Collection, Iterator
from typing import Any

Call = dict[str, Any]


def _call(value: Any, names: Collection[str]) -> Call | None:
    if not isinstance(value, dict) or value.keys() - {"name", "type", "arguments", "parameters"}:
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        function = {"name": value.get("name"), "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
    except (ValueError, RecursionError):
        return None
    known = isinstance(arguments, dict) and isinstance(function["name"], str) and function["name"] in names
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function} if known else None


def _calls(text: str, names: Collection[str]) -> list[Call]:
    """Objects one after another, or with semicolons between. Empty unless all of the text is calls."""
    calls, decoder = [], json.JSONDecoder(strict=False)
    while text := text.lstrip("; \t\r\n"):
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError):
            return []
        if (call := _call(value, names)) is None:
            return []
        calls.append(call)
        text = text[end:]
    return calls


class Parser:
    """Passes text through. Its subclasses hold back what may be a call, and give it as text if it is none."""

    MARKS: tuple[str, ...] = ()
    PARALLEL = True

    def __init__(self, names: Collection[str] = ()) -> None:
        self._names, self._held = names, ""

    def feed(self, text: str, last: bool) -> Iterator[str | Call]:
        yield text


class Hermes(Parser):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, as Hermes and Qwen write it."""

    MARKS = OPEN, CLOSE = "<tool_call>", "</tool_call>"
    _after_a_call, _said = False, ""

    def feed(self, text: str, last: bool) -> Iterator[str | Call]:
        self._held += text
        while (start := self._held.find(self.OPEN)) >= 0:
            before, rest = self._held[:start], self._held[start + len(self.OPEN) :]
            thinking = (said := self._said + before).rfind("<think>") > said.rfind("</think>")
            calls, end = ([], 0) if thinking else self._closed(rest, last)
            if not (calls or last or thinking):  # the closing mark may have been inside a string
                yield self._text(before.rstrip())
                self._held = self._held[len(before.rstrip()) :]
                return
            yield self._text(before.rstrip() if calls else before + self.OPEN)
            yield from calls
            self._held, self._after_a_call = rest[end:], bool(calls)
        mark = next((size for size in range(len(self.OPEN), 0, -1) if self._held.endswith(self.OPEN[:size])), 0)
        sure = self._held if last else self._held[: len(self._held) - mark].rstrip()
        self._held = self._held[len(sure) :]
        yield self._text(sure)

    def _closed(self, rest: str, last: bool) -> tuple[list[Call], int]:
        """The calls that `rest` begins with, and where they end. A model may stop without the closing mark."""
        at = -1
        while (at := rest.find(self.CLOSE, at + 1)) >= 0:
            if calls := _calls(rest[:at], self._names):
                return calls, at + len(self.CLOSE)
        calls = _calls(rest, self._names) if last else []
        return calls, len(rest) if calls else 0

    def _text(self, text: str) -> str:
        """Pass text on. White space after a call is kept only between two texts."""
        text = text.lstrip() if self._after_a_call and not (self._said and text.strip()) else text
        self._after_a_call &= not text
        self._said += text
        return text


class Llama3(Parser):
    """Parses a whole answer of {"name": ..., "parameters": ...}."""

    TAG = "<|python_tag|>"
    PARALLEL = False  # its template refuses a turn with several calls, so the chat could not go on
    _is_text = False

    def feed(self, text: str, last: bool) -> Iterator[str | Call]:
        self._held += text
        body = self._held.lstrip().removeprefix(self.TAG).lstrip()
        self._is_text |= not (body.startswith("{") or self.TAG.startswith(body))
        if self._is_text or last:
            held, self._held = self._held, ""
            calls = [] if self._is_text else _calls(body, self._names)
            yield from calls
            yield "" if calls else held


def style_of(template: Any) -> type[Parser] | None:
    """Pick the parser for the calls that a chat template tells the model to write."""
    text = (template.get("tool_use") or template.get("default", "")) if isinstance(template, dict) else template or ""
    if Hermes.OPEN in text and "<function=" not in text and "<arg_key>" not in text:
        return Hermes
    return Llama3 if "<|start_header_id|>" in text and "ipython" in text else None
