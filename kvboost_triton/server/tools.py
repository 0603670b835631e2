"""Finds tool calls in a model's text as it comes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from transformers.utils.chat_parsing.content_parsers import parse_content

from kvboost_triton.server import python_calls
from kvboost_triton.text.thinking import THINK
from kvboost_triton.text.unions import referent

Call = dict[str, Any]
Tools = Mapping[str, Mapping[str, Any]]  # the schemas of their arguments, by name


def as_call(value: Any, names: Collection[str]) -> Call | None:
    if not isinstance(value, dict) or value.keys() - {"name", "type", "id", "arguments", "parameters"}:
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        function = {"name": value.get("name"), "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
    except (TypeError, ValueError, RecursionError):
        return None
    known = isinstance(arguments, dict) and isinstance(function["name"], str) and function["name"] in names
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function} if known else None


def _calls(text: str, names: Collection[str]) -> list[Call]:
    """Objects one after another, or with commas or semicolons between. Empty unless all of the text is calls."""
    calls, decoder = [], json.JSONDecoder(strict=False)
    while text := text.lstrip(";, \t\r\n"):
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError):
            return []
        if (call := as_call(value, names)) is None:
            return []
        calls.append(call)
        text = text[end:]
    return calls


def _kinds(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a parameter's schema names, or that its listed values have."""
    kinds, left = set[str](), [schema]
    for one in itertools.islice(left, 1000):  # references may go round
        if not isinstance(one, dict):
            continue
        named, values = one.get("type"), one["enum"] if isinstance(one.get("enum"), list) else []
        kinds.update(map(str, named if isinstance(named, list) else [named]))
        kinds.update("string" for value in [*values, one.get("const")] if isinstance(value, str))
        left += [option for key in ("anyOf", "oneOf", "allOf") if isinstance(one.get(key), list) for option in one[key]]
        left += filter(None, [referent(one, root)])
    return kinds


def _typed(text: str, kinds: set[str]) -> Any:
    """A parameter that is written bare: text where its schema allows that, and else JSON or Python's spelling of it."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        if "string" not in kinds or {list: "array", dict: "object", type(None): "null"}.get(type(value)) in kinds:
            return value
    return text


def _bare_call(name: str, pairs: list[tuple[str, str]], tools: Tools, run_on: str = "(?!)") -> list[Call]:
    """No call if a value matches `run_on`: the model has then left a tag open, and the value holds what follows it."""
    root = tools.get(name) or {}
    known = root["properties"] if isinstance(root.get("properties"), dict) else {}
    if any(re.search(run_on, text) for _, text in pairs):
        return []
    arguments = {key: _typed(text, _kinds(known.get(key), root)) for key, text in pairs}
    return [call] if (call := as_call({"name": name, "arguments": arguments}, tools)) else []


def channel_call(name: str, body: str, tools: Tools) -> Call | None:
    """From a message to a function: gpt-oss's is JSON, and Muse's XML."""
    if not (body.lstrip().startswith("<atem:") and body.rstrip().endswith("</atem:function_calls>")):
        return as_call({"name": name, "arguments": body}, tools)
    pairs = re.findall(r'<atem:parameter name="([^"]*)">(.*?)</atem:parameter>', body, re.S)
    calls = _bare_call(name, pairs, tools, '<atem:parameter name="')
    return calls[0] if calls and body.count("<atem:invoke ") < 2 else None


def partial_mark(text: str, mark: str) -> int:
    """How many of a text's last characters may be the start of a mark."""
    sizes = range(len(mark) - 1, 0, -1) if mark[0] in text[-len(mark) :] else ()
    return next((size for size in sizes if text.endswith(mark[:size])), 0)


class Parser:
    """Passes text through. Its subclasses hold back what may be a call, and give it as text if it is none."""

    MARKS: tuple[str, ...] = ()
    PARALLEL = True
    body_starts: tuple[str, ...] = ()  # these open a call too, where a model leaves out the mark before them

    def __init__(self, tools: Tools | None = None) -> None:
        self._names, self._held = tools or {}, ""

    def feed(self, text: str, last: bool) -> Iterator[str | Call]:
        yield text


class Hermes(Parser):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, as Hermes and Qwen write it."""

    OPEN, CLOSE = "<tool_call>", "</tool_call>"
    MARKS: tuple[str, ...] = OPEN, CLOSE
    VALUE: tuple[str, str] | None = None  # what stands around a value that is written bare
    _after_a_call, _said = False, ""
    _searched = 0  # how much of a held call is known to have no end
    _open_values: int | None = None  # `VALUE`s left open since a call that did not parse. A call in one is only quoted

    @functools.cached_property
    def _opening(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, [self.OPEN, *self.body_starts])))

    def feed(self, text: str, last: bool) -> Iterator[str | Call]:
        self._held += text
        while found := self._opening.search(self._held):
            before, body = self._held[: found.start()], self._held[found.start() :].removeprefix(self.OPEN)
            is_quoted = self._open_values is not None and self._open_values + self._opened(before) > 0
            calls, end = ([], 0) if is_quoted else self._closed(body, last)
            is_drafted = self._is_drafted(before, body[end:], last) if calls else False
            if not last and (not calls or is_drafted is None):  # the closing mark may have been inside a string
                yield self._text(before.rstrip())
                self._held = self._held[len(before.rstrip()) :]
                self._searched = 0 if calls else max(len(body) - len(self.CLOSE) + 1, 0)
                return
            self._searched = 0
            if calls and not is_drafted:
                yield self._text(before.rstrip())
                yield from calls
                self._held, self._after_a_call = body[end:], True
            else:
                yield self._text(before + found[0])
                self._held = self._held[found.end() :]
                self._open_values = max(self._open_values or 0, 0)
        mark = max(partial_mark(self._held, one) for one in (self.OPEN, *self.body_starts))
        sure = self._held if last else self._held[: len(self._held) - mark].rstrip()
        self._held = self._held[len(sure) :]
        yield self._text(sure)

    def _opened(self, text: str) -> int:
        return text.count(self.VALUE[0]) - text.count(self.VALUE[1]) if self.VALUE else 0

    def _is_drafted(self, before: str, after: str, last: bool) -> bool | None:
        """Whether a call stands in a <think> block in the middle of an answer. None while that is not yet known."""
        earlier, opened, since = (self._said + before).rpartition(THINK.open)
        if not opened or THINK.close in since or earlier.endswith("`") or earlier.count("```") % 2:  # or it is code
            return False
        prose = re.sub(f"(?s)(?:{self._opening.pattern}).*?(?:{re.escape(self.CLOSE)}|$)", "", after)
        if THINK.close in prose:
            return True
        # Never closed, the tag is only spoken of if it stands in a sentence like a word. Else thinking was cut short.
        return not (earlier.rpartition("\n")[2].strip() and re.match(r"[^\w\n]", since)) if last else None

    def _closed(self, rest: str, last: bool) -> tuple[list[Call], int]:
        """The calls that `rest` begins with, and where they end. A model may stop without the closing mark."""
        at = self._searched - 1
        while (at := rest.find(self.CLOSE, at + 1)) >= 0:
            if calls := self._parse(rest[:at]):
                return calls, at + len(self.CLOSE)
        calls = self._parse(rest) if last else []
        return calls, len(rest) if calls else 0

    def _parse(self, body: str) -> list[Call]:
        """Every style takes JSON too, which is what a strict tool's grammar makes the model write."""
        return _calls(body, self._names) or self._own_form(body.strip())

    def _own_form(self, body: str) -> list[Call]:
        return []

    def _text(self, text: str) -> str:
        """Pass text on. White space after a call is kept only between two texts."""
        text = text.lstrip() if self._after_a_call and not (self._said and text.strip()) else text
        self._after_a_call &= not text
        self._said += text
        if self._open_values is not None:
            self._open_values += self._opened(text)
        return text


class Xml(Hermes):
    """<function=name><parameter=key>value</parameter></function> in those tags: Qwen3-Coder, Qwen3.5 and Nemotron 3."""

    VALUE = "<parameter=", "</parameter>"
    _HEAD, _TAIL = re.compile(r"\s*(?:<tool_call>\s*)?<function=([^>\n]+)>"), re.compile(r"\s*</function>")
    _KEY, _TAG = re.compile(r"\s*<parameter=([^>\n]+)>\n?"), re.compile(r"(?<=[\n>])<parameter=[^>\n]+>|</parameter>")
    _AFTER_A_VALUE = re.compile(r"\s*(<parameter=|</?function|</?tool_call>)")

    def __init__(self, tools: Tools | None = None) -> None:
        super().__init__(tools)
        self.body_starts = tuple(f"<function={name}>" for name in self._names)

    def _own_form(self, body: str) -> list[Call]:
        calls, at = list[Call](), 0
        while head := self._HEAD.match(body, at):
            pairs, at = [], head.end()
            while (key := self._KEY.match(body, at)) and (end := self._end_of_value(body, key.end())):
                pairs.append((key[1], body[key.end() : end.start()].removesuffix("\n")))
                at = end.end()
            if not ((tail := self._TAIL.match(body, at)) and (call := _bare_call(head[1], pairs, self._names))):
                return []
            calls, at = calls + call, tail.end()
        return calls if at == len(body) else []

    def _end_of_value(self, body: str, start: int) -> re.Match[str] | None:
        """A value may quote whole parameters. One that is left open runs on into the next, and so has no end."""
        depth = 0
        for tag in self._TAG.finditer(body, start):
            if tag[0] == "</parameter>" and not depth and self._AFTER_A_VALUE.match(body, tag.end()):
                return tag
            depth = max(depth - 1, 0) if tag[0] == "</parameter>" else depth + 1
        return None


class Glm(Hermes):
    """name<arg_key>key</arg_key><arg_value>value</arg_value> in those tags."""

    MARKS = (*Hermes.MARKS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    VALUE = "<arg_value>", "</arg_value>"
    _PAIR = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|$))", re.S)

    def _own_form(self, body: str) -> list[Call]:
        name = self._PAIR.sub("", body).strip()
        return _bare_call(name, self._PAIR.findall(body), self._names, r"</arg_key>\s*<arg_value>")


class Gemma(Hermes):
    """Gemma 4's <|tool_call>call:name{key:<|"|>text<|"|>}<tool_call|>."""

    OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
    MARKS = OPEN, CLOSE, QUOTE

    def _own_form(self, body: str) -> list[Call]:
        name, brace, rest = body.removeprefix("call:").partition("{")
        parts = (brace + rest).split(self.QUOTE)  # transformers would take only keys that are words
        parts[::2] = (re.sub(r'(?<=[{,])\s*([^\s:,{}\[\]"][^:,{}\[\]"]*):', r'"\1":', part) for part in parts[::2])
        try:
            value = parse_content(self.QUOTE.join(parts), "json", {"string_delims": [[self.QUOTE] * 2]})
        except (ValueError, RecursionError):
            return []
        return [call] if (call := as_call({"name": name, "arguments": value}, self._names)) else []


class Mistral(Hermes):
    """[TOOL_CALLS]name[ARGS]{...} for each call or, in older models, [TOOL_CALLS] and a list of them."""

    OPEN, CLOSE = "[TOOL_CALLS]", "\0"  # nothing closes one
    MARKS = OPEN, "[ARGS]", "[CALL_ID]"

    def _own_form(self, body: str) -> list[Call]:
        calls = []
        for part in body.split(self.OPEN):
            name, mark, arguments = part.partition("[ARGS]")
            named = mark and as_call(
                {"name": name.partition("[CALL_ID]")[0].strip(), "arguments": arguments}, self._names
            )
            calls.append([named] if named else _calls(part.strip().removeprefix("[").removesuffix("]"), self._names))
        return [call for some in calls for call in some] if all(calls) else []


class Pythonic(Hermes):
    """LFM2.5's <|tool_call_start|>[name(key="text"), ...]<|tool_call_end|>."""

    OPEN, CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
    MARKS = OPEN, CLOSE

    def _own_form(self, body: str) -> list[Call]:
        calls = [as_call({"name": name, "arguments": given}, self._names) for name, given in python_calls.read(body)]
        return [call for call in calls if call] if all(calls) else []


class Olmo(Pythonic):
    """The same, with a call on each line."""

    OPEN, CLOSE = "<function_calls>", "</function_calls>"
    MARKS = OPEN, CLOSE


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


class Bare(Llama3):
    """Parses an answer that a grammar has made calls alone, in any model. Each is on a line."""

    PARALLEL = True

    def feed(self, text: str, last: bool) -> Iterator[str | Call]:
        line, ended, rest = (self._held + text).rpartition("\n")
        if ended and not self._is_text and (calls := _calls(line, self._names)):
            yield from calls
            self._held, text = "", rest
        yield from super().feed(text, last)


def style_of(template: str) -> type[Parser] | None:
    """Pick the parser for the calls that a chat template tells the model to write."""
    signs = {"<function=": Xml, "<arg_key>": Glm, Gemma.OPEN: Gemma, Mistral.OPEN: Mistral, Hermes.OPEN: Hermes}
    signs |= {Pythonic.OPEN: Pythonic, Olmo.OPEN: Olmo}
    if "<|start_header_id|>" in template and "ipython" in template and Hermes.OPEN not in template:
        return Llama3
    return next((style for sign, style in signs.items() if sign in template), None)
