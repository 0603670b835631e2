"""The tools that one request offers: the grammars that hold their calls, and the parser that reads them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from kvboost_triton.server import errors, schema, tools
from kvboost_triton.server.errors import ApiError
from kvboost_triton.server.schema import Function
from kvboost_triton.text.grammar import Guide
from kvboost_triton.text.layouts import AnswerLayout, JsonValue
from kvboost_triton.text.thinking import HARMONY, Marks

_SPACE = r"[ \n]"
_NO_ARGUMENTS = {"additionalProperties": False}
# Each of these ends where the arguments of a call begin.
_REST_OF_HEADER = r"((?!<\|message\|>).)*<\|message\|>$"
_CHANNEL_CALL = r"to=(functions\.)?(?P<name>[^\s<]++)" + _REST_OF_HEADER
_ANY_CHANNEL_CALL = r"to=(?!(self|user)[\s<])" + _REST_OF_HEADER
_LLAMA3_CALL = r'"name": ?"(?P<name>[^"]*)", ?"parameters":$'


def _answer_value(response_format: schema.ResponseFormat | None) -> JsonValue | None:
    if not response_format or (wanted := response_format.wanted) is None:
        return None
    given = response_format.json_schema
    return JsonValue(wanted, strict=not given or given.strict is not False)


def format_guide(response_format: schema.ResponseFormat | None) -> Guide | None:
    """Return what holds the answers of a request without tools to its response format, if it has one."""
    value = _answer_value(response_format)
    return Guide(AnswerLayout(value)) if value else None


class Toolset(NamedTuple):
    functions: list[Function]  # those that may be called
    style: type[tools.Parser] | None  # the model's own
    marks: Marks | None
    is_forced: bool
    is_parallel: bool
    answer_value: JsonValue | None  # an answer that is no call

    @classmethod
    def of(cls, body: schema.Chat, style: type[tools.Parser] | None, marks: Marks | None) -> Toolset:
        choice, is_parallel = body.tool_choice, body.parallel_tool_calls and (style or tools.Parser).PARALLEL
        functions = [] if choice == "none" else [tool.function for tool in body.tools or ()]
        if isinstance(choice, schema.NamedTool):
            functions, is_parallel = [one for one in functions if one.name == choice.function.name], False
        answer = _answer_value(body.response_format)
        made = cls(functions, style, marks, choice not in ("auto", "none"), is_parallel, answer)
        if made.is_forced and not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not among the tools", "tool_choice")
        if functions and not (style or marks is HARMONY or made.is_all_json):
            why = "this model writes calls in a style that is not known, but can be made to call one with tool_choice"
            raise errors.unsupported("tools", why)
        return made

    @property
    def answer(self) -> dict[str, Any] | None:
        """The schema of an answer that is no call."""
        return self.answer_value.schema if self.answer_value else None

    @property
    def is_all_json(self) -> bool:
        """Whether a grammar holds all that follows the thinking."""
        return self.is_forced or self.answer is not None

    @property
    def schemas(self) -> tools.Tools:
        return {function.name: function.parameters or {} for function in self.functions}

    def parser(self) -> tools.Parser:
        style = tools.Bare if self.is_all_json else self.style
        parser = style(self.schemas) if style and self.functions else tools.Parser()
        if any(function.strict for function in self.functions):
            parser.body_starts = ()  # the grammar begins only at the mark
        return parser

    def guide(self) -> Guide | None:
        """Return what the answers are held to, if anything. This reads no schema, so it may run on the event loop.

        A forced call is plain JSON. A strict one is held to its schema from where the model begins it.
        """
        if not (self.is_all_json or any(function.strict for function in self.functions)):
            return None
        arguments = [self._arguments(function) for function in self.functions]
        whole = None
        if self.is_forced:
            whole = AnswerLayout(tools=arguments, more=self.is_parallel)
        elif self.answer_value:
            whole = AnswerLayout(self.answer_value, arguments)
        return Guide(whole, self._calls(whole, arguments))

    def _arguments(self, function: Function) -> JsonValue:
        is_enforced = function.strict or self.is_forced
        parameters = (function.parameters or _NO_ARGUMENTS) if is_enforced else None
        return JsonValue(parameters, function.strict, function.name)

    def _calls(
        self, whole: AnswerLayout | None, arguments: list[JsonValue]
    ) -> list[tuple[str, dict[str, AnswerLayout]]]:
        """Return the grammars that begin where the model begins a call in its own form."""
        if whole and arguments and self.marks is HARMONY:
            # A message to any other recipient has to name a function in its body.
            return [(_CHANNEL_CALL, _by_name(arguments)), (_ANY_CHANNEL_CALL, {"": whole})]
        if whole:
            return []
        if self.marks is HARMONY or self.style is tools.Llama3:
            start = _CHANNEL_CALL if self.marks is HARMONY else _LLAMA3_CALL
            return [(start, _by_name([one for one in arguments if one.strict]))]
        opening = re.escape(getattr(self.style, "OPEN", ""))
        return [(opening, {"": AnswerLayout(tools=arguments, before=_SPACE)})]


def _by_name(arguments: list[JsonValue]) -> dict[str, AnswerLayout]:
    return {str(one.tool): AnswerLayout(one, before=_SPACE) for one in arguments}
