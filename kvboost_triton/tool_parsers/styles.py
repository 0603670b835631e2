"""Parses each model family's format of tool calls."""

from __future__ import annotations

import re
from typing import Any

from kvboost_triton.text.reasoning import THINK
from kvboost_triton.tool_parsers.calls import Call, CallBuilder, Markup, NoCall, parse_or_refuse
from kvboost_triton.tool_parsers.literals import GEMMA_QUOTE, close_gemma_string, find_open_gemma_string, take_bracketed
from kvboost_triton.tool_parsers.parser import CallParser, Parser
from kvboost_triton.tool_parsers.prose import Prose
from kvboost_triton.tool_parsers.scanner import Reading, Scanner
from kvboost_triton.tool_parsers.tags import TagSet, read_arguments

_NAME = re.compile(r"[\w.:/-]*")
_TAGGED_NAME = re.compile(r'[^<>"\n]*')
_SEPARATORS = re.compile(r"[\s;,}]*")  # with the brace that models add by mistake


class Hermes(CallParser):
    """Parses <tool_call>{"name": ..., "arguments": ...}</tool_call>, as Hermes and Qwen write it.

    Subclasses have their own marks and their own form between them. Each takes JSON there too, which is what a strict
    tool's grammar makes the model write.
    """

    OPEN = "<tool_call>"
    CLOSE = "</tool_call>"
    MARKS: tuple[str, ...] = OPEN, CLOSE

    def read_thinking(self, scanner: Scanner) -> Reading[None]:
        return self._read(scanner)

    def _read(self, scanner: Scanner) -> Reading[None]:
        prose = Prose()

        def emit_text(text: str) -> None:
            prose.add(text)
            scanner.emit(text)

        while mark := (yield from scanner.take_until(self.OPEN, *self.body_starts, sink=emit_text)):
            if mark != self.OPEN and prose.is_in_code():
                yield from scanner.take(mark)
                continue
            try:
                yield from self._read_block(scanner, prose)
            except NoCall:
                emit_text(scanner.release())

    def _read_block(self, scanner: Scanner, prose: Prose) -> Reading[None]:
        """Read one call or several, which may be in a list. Each counts once it is whole, whatever follows it."""
        is_marked = bool((yield from scanner.take(self.OPEN)))
        yield from scanner.take_space()
        is_list = not (yield from scanner.peek(self.OPEN)) and bool((yield from scanner.take("[")))
        is_first = True
        while True:
            yield from scanner.take_space()
            is_announced = is_first or is_list
            call = yield from self._read_call(scanner, is_announced)
            if call["function"]["name"] not in self._builder.tools:
                is_between_marks = is_marked and (is_announced or bool(self.CLOSE))
                is_mention = call["function"]["arguments"] == "{}" and (prose.is_in_code() or prose.is_in_a_sentence())
                if is_mention or not is_between_marks:
                    raise NoCall
            taken = scanner.between(0, scanner.position)
            source = taken.rstrip()  # a reader of tags may have looked past the call's end
            if self.CLOSE and source == taken and (yield from scanner.peek("`")):  # a call's start, quoted as code
                raise NoCall
            scanner.emit(Markup(source, call))
            scanner.emit(scanner.release()[len(source) :])
            prose.add_call()
            if self.CLOSE and source.endswith(self.CLOSE):
                return
            is_first = False
            yield from scanner.take_run(_SEPARATORS)
            if is_list and (yield from scanner.take("]")):
                is_list = False
                scanner.emit(Markup(scanner.release()))
                yield from scanner.take_run(_SEPARATORS)
            is_closed = yield from scanner.take(self.CLOSE)
            if is_closed or (yield from scanner.peek(self.OPEN)) or not (yield from scanner.next_character()):
                scanner.emit(Markup(scanner.release()))
                return

    def _read_call(self, scanner: Scanner, is_announced: bool) -> Reading[Call]:
        """Read one call. Where no mark or list announces one, an object with only a name is data."""
        if not (yield from scanner.peek("{")):
            return (yield from self._read_own_form(scanner))
        value = yield from self._read_literal(scanner)
        if not is_announced and not value.keys() & {"arguments", "parameters"}:
            raise NoCall
        return self._builder.from_object(value)

    def _read_own_form(self, scanner: Scanner) -> Reading[Call]:
        """Read one call that is not a JSON object, or raise NoCall."""
        yield from ()
        raise NoCall

    def _read_literal(self, scanner: Scanner, opening: str = "{") -> Reading[Any]:
        """Read an object or, in round brackets, a Python call's arguments."""
        yield from scanner.take_space()
        if not (yield from scanner.peek(opening)):
            raise NoCall
        # No valid string holds the next call's start with its quotes unescaped. So a lost quote costs only one call.
        next_calls = tuple(f'{self.CLOSE}{gap}{self.OPEN}{gap}{{"name"' for gap in ("", "\n"))
        text = yield from take_bracketed(scanner, self.CLOSE, (self.OPEN, THINK.close), next_calls)
        if text is None:
            raise NoCall
        return parse_or_refuse(text, as_keywords=opening == "(")


def read_tagged_call(scanner: Scanner, name: str, tags: TagSet, builder: CallBuilder) -> Reading[Call]:
    """Read a call's parameters. With neither those nor a closing tag, it has to name a tool that takes none."""
    types = builder.types(name)
    arguments = yield from read_arguments(scanner, tags, types)
    takes_none = name in builder.tools and not types.properties
    if not (arguments.values or arguments.is_closed or takes_none):
        raise NoCall
    return builder.call(name, arguments.values)


def read_tagged_name(scanner: Scanner, tags: TagSet) -> Reading[str]:
    """Read the tag that opens a function. It ends as a key's does."""
    if not (yield from scanner.take(tags.function_open)):
        raise NoCall
    name = yield from scanner.take_run(_TAGGED_NAME)
    if not (yield from scanner.take(tags.key_close)):
        raise NoCall
    return name.strip()


class Xml(Hermes):
    """Parses <function=name><parameter=key>value</parameter></function> inside <tool_call> tags.

    Qwen3-Coder, Qwen3.5 and Nemotron 3 write this.
    """

    TAGS = TagSet(
        block_open=Hermes.OPEN,
        block_close=Hermes.CLOSE,
        function_open="<function=",
        function_close="</function>",
        key_open="<parameter=",
        key_close=">",
        value_open="",
        value_close="</parameter>",
        padding="\n",
    )
    body_starts: tuple[str, ...] = (TAGS.function_open,)

    def _read_own_form(self, scanner: Scanner) -> Reading[Call]:
        name = yield from read_tagged_name(scanner, self.TAGS)
        return (yield from read_tagged_call(scanner, name, self.TAGS, self._builder))


class Glm(Hermes):
    """Parses GLM's name<arg_key>key</arg_key><arg_value>value</arg_value> inside <tool_call> tags."""

    TAGS = TagSet(
        block_open=Hermes.OPEN,
        block_close=Hermes.CLOSE,
        function_open="",
        function_close="",
        key_open="<arg_key>",
        key_close="</arg_key>",
        value_open="<arg_value>",
        value_close="</arg_value>",
    )
    MARKS = (*Hermes.MARKS, TAGS.key_open, TAGS.key_close, TAGS.value_open, TAGS.value_close)

    def _read_own_form(self, scanner: Scanner) -> Reading[Call]:
        name = yield from scanner.take_run(_NAME)
        return (yield from read_tagged_call(scanner, name, self.TAGS, self._builder))


class Gemma(Hermes):
    """Parses Gemma 4's <|tool_call>call:name{key:<|"|>text<|"|>}<tool_call|>."""

    OPEN = "<|tool_call>"
    CLOSE = "<tool_call|>"
    MARKS = OPEN, CLOSE, GEMMA_QUOTE

    def _read_own_form(self, scanner: Scanner) -> Reading[Call]:
        is_marked = yield from scanner.take("call:")
        name = yield from scanner.take_run(_NAME)
        if is_marked and (yield from scanner.peek(self.CLOSE)):
            return self._builder.call(name, {})
        start = scanner.position
        try:
            arguments = yield from self._read_literal(scanner)
        except NoCall:
            arguments = self._recover(scanner, name, scanner.between(start, scanner.position))
        return self._builder.call(name, arguments)

    def _recover(self, scanner: Scanner, name: str, text: str) -> Any:
        """If a string ran on past the call's end, go back there. Return the arguments if the string's end is plain."""
        string_start = find_open_gemma_string(text, scanner.is_cut_off)
        if string_start is None:
            raise NoCall
        depth = 1
        for mark in re.compile(f"{re.escape(self.OPEN)}|{re.escape(self.CLOSE)}").finditer(text, string_start):
            depth += 1 if mark[0] == self.OPEN else -1
            if not depth:
                break
        if depth or not scanner.go_back(len(text) - mark.start()):
            raise NoCall
        keys = self._builder.types(name).properties
        return parse_or_refuse(close_gemma_string(text[:string_start], text[string_start : mark.start()], keys))


class Mistral(Hermes):
    """Parses [TOOL_CALLS]name[ARGS]{...} for each call or, in older models, [TOOL_CALLS] and a list of them."""

    OPEN = "[TOOL_CALLS]"
    CLOSE = ""  # nothing closes a call
    ARGUMENTS = "[ARGS]"
    CALL_ID = "[CALL_ID]"
    MARKS = OPEN, ARGUMENTS, CALL_ID

    def _read_own_form(self, scanner: Scanner) -> Reading[Call]:
        name = yield from scanner.take_run(_NAME)
        if (yield from scanner.take(self.CALL_ID)):
            yield from scanner.take_run(_NAME)
        space = yield from scanner.take_space()
        if (yield from scanner.take(self.ARGUMENTS)):
            yield from scanner.take_space()
            has_ended = not (yield from scanner.next_character()) and not scanner.is_cut_off
            if has_ended or (yield from scanner.peek(self.OPEN)):
                return self._builder.call(name, {})
        elif space and name not in self._builder.tools:  # a word of the text after a call
            raise NoCall
        return self._builder.call(name, (yield from self._read_literal(scanner)))


class Pythonic(Hermes):
    """Parses LFM2.5's <|tool_call_start|>[name(key="text"), ...]<|tool_call_end|>."""

    OPEN = "<|tool_call_start|>"
    CLOSE = "<|tool_call_end|>"
    MARKS = OPEN, CLOSE

    def _read_own_form(self, scanner: Scanner) -> Reading[Call]:
        name = yield from scanner.take_run(_NAME)
        return self._builder.call(name, (yield from self._read_literal(scanner, "(")))


class Olmo(Pythonic):
    """Parses Python-style calls inside <function_calls> tags, one on each line."""

    OPEN = "<function_calls>"
    CLOSE = "</function_calls>"
    MARKS = OPEN, CLOSE


class Llama3(CallParser):
    """Parses {"name": ..., "parameters": ...} at the start of an answer."""

    TAG = "<|python_tag|>"
    PARALLEL = False  # its template refuses a turn with several calls, so the chat could not go on

    def _read(self, scanner: Scanner) -> Reading[None]:
        yield from scanner.take_space()
        yield from scanner.take(self.TAG)
        yield from scanner.take_space()
        while (yield from scanner.peek("{")):
            text = yield from take_bracketed(scanner)
            try:
                call = self._as_call(parse_or_refuse(text or ""))
            except NoCall:
                break
            scanner.emit(Markup(scanner.release(), call))
            yield from scanner.take_run(_SEPARATORS)
            if not (yield from scanner.next_character()):
                scanner.emit(Markup(scanner.release()))
        yield from scanner.take_until(sink=scanner.emit)

    def _as_call(self, value: Any) -> Call:
        """Make a call. No mark tells it from an answer in JSON, so a name that was not offered needs arguments."""
        call = self._builder.from_object(value)
        has_arguments = isinstance(value.get("arguments", value.get("parameters")), dict)
        if call["function"]["name"] not in self._builder.tools and not has_arguments:
            raise NoCall
        return call


class Bare(Llama3):
    """Parses the JSON calls, one on each line, that a grammar forces any model to write."""

    PARALLEL = True

    def _as_call(self, value: Any) -> Call:
        """Make a call to a tool that was offered. All else that the grammar allows is an answer."""
        call = self._builder.from_object(value)
        if call["function"]["name"] not in self._builder.tools:
            raise NoCall
        return call


def style_of(template: str) -> type[Parser] | None:
    """Pick the parser for the calls that a chat template tells the model to write."""
    signs = {"<function=": Xml, "<arg_key>": Glm, Gemma.OPEN: Gemma, Mistral.OPEN: Mistral, Hermes.OPEN: Hermes}
    signs |= {Pythonic.OPEN: Pythonic, Olmo.OPEN: Olmo}
    if "<|start_header_id|>" in template and "ipython" in template and Hermes.OPEN not in template:
        return Llama3
    return next((style for sign, style in signs.items() if sign in template), None)
