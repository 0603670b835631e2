"""Answers that are expensive to parse, in each style of tool call."""

from __future__ import annotations

import re
import types
from typing import Any, NamedTuple

from kvboost_triton import Piece, tool_parsers
from kvboost_triton.text.reasoning import THINK
from kvboost_triton.tool_parsers.answers import ChannelReader, Reader

TOKEN_CHARACTERS = 4
TOOLS: tool_parsers.Tools = {"f": {"properties": {"a": {"type": "array"}}}}
_CHANNEL_TOKENS = "<|start|>", "<|channel|>", "<|message|>", "<|call|>"
_END_OF_TURN = 1


class CallForm(NamedTuple):
    """A style's call, in two halves with a value between them."""

    parser: type[tool_parsers.Parser]
    start: str
    end: str
    has_channels: bool = False


_JSON_START = '{"name": "f", "arguments": {"a": '
FORMS = {
    "Hermes": CallForm(tool_parsers.Hermes, f"<tool_call>{_JSON_START}", "}}</tool_call>"),
    "XML": CallForm(tool_parsers.Xml, "<tool_call><function=f><parameter=a>", "</parameter></function></tool_call>"),
    "GLM": CallForm(tool_parsers.Glm, "<tool_call>f<arg_key>a</arg_key><arg_value>", "</arg_value></tool_call>"),
    "Gemma": CallForm(tool_parsers.Gemma, "<|tool_call>call:f{a:", "}<tool_call|>"),
    "Mistral": CallForm(tool_parsers.Mistral, '[TOOL_CALLS]f[ARGS]{"a": ', "}"),
    "Pythonic": CallForm(tool_parsers.Pythonic, "<|tool_call_start|>[f(a=", ")]<|tool_call_end|>"),
    "OLMo": CallForm(tool_parsers.Olmo, "<function_calls>f(a=", ")</function_calls>"),
    "Llama 3": CallForm(tool_parsers.Llama3, _JSON_START, "}}"),
    "bare JSON": CallForm(tool_parsers.Bare, _JSON_START, "}}\n"),
    "gpt-oss": CallForm(tool_parsers.Parser, '<|start|>assistant to=functions.f<|message|>{"a": ', "}<|call|>", True),
    "Muse": CallForm(
        tool_parsers.Parser,
        '<|start|>assistant to=f<|message|><atem:function_calls><atem:invoke name="f"><atem:parameter name="a">',
        "</atem:parameter></atem:invoke></atem:function_calls><|call|>",
        True,
    ),
}


def hostile_answers(form: CallForm, length: int) -> dict[str, str]:
    """Return answers of about so many characters, by what each is made of."""

    def repeated(text: str) -> str:
        return text * (length // len(text))

    call = f"{form.start}[1]{form.end}"
    last_marks = re.sub("^</[^>]*>", "", form.end)
    return {
        "calls": repeated(call),
        "broken calls": repeated(f"{form.start}[1]]{form.end}"),
        "opening marks": repeated(form.start[: len(form.start) // 2]),
        "unclosed values": repeated(form.start),
        "unclosed values before text": repeated(f"{form.start}1{last_marks} So."),
        "unclosed strings before text": repeated(f'{form.start}<|"|>a{form.end} So.'),
        "code marks": repeated("`a``~\n") + call,
        "closing marks": form.start + '"' + repeated(form.end),
        "one long string": f'{form.start}"{repeated("word ")}"{form.end}',
        "one long Python list": f"""{form.start}[{repeated("'word', None, ")}]{form.end}""",
        "escaped quotes": form.start + '["' + repeated('\\"') + form.end,
        "brackets": form.start + repeated("[") + form.end,
        "digits": f"{form.start}{repeated('1')}x{form.end}",
        "white space": repeated(" ") + "a",
        "white space in a call": f"a{form.start}{repeated(' ')}1{form.end}",
        "white space in thinking": f"<think>a{repeated(' ')}b",
        "calls in thinking": f"<think>{repeated(call)}",
        "calls in late thinking": f"Well.\n<think>{repeated(call)}",
    }


def tokens_of(text: str) -> list[Piece]:
    """Cut a text into short pieces. Channel marks stay whole, since they count only as tokens.

    The turn ends there, since an answer that is cut off is not read again for missing marks.
    """
    for mark in _CHANNEL_TOKENS:
        text = text.replace(mark, f"\0{mark}\0")
    pieces = []
    for part in text.split("\0"):
        size = len(part) if part in _CHANNEL_TOKENS else TOKEN_CHARACTERS
        pieces += [Piece(0, part[start : start + size], None, True) for start in range(0, len(part), size)]
    return [*pieces, Piece(_END_OF_TURN, "", None, True)]


def reader_of(form: CallForm) -> Reader:
    spelling: Any = types.SimpleNamespace(special={_END_OF_TURN: "<|endoftext|>"})
    if form.has_channels:
        return ChannelReader(spelling, form.parser(TOOLS), TOOLS, True, None)
    return Reader(spelling, form.parser(TOOLS), THINK, False, True, None)
