"""Makes, from one request's tools, the grammars that constrain their calls and the parser that reads them."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from kvboost_triton import tool_parsers
from kvboost_triton.server import errors, openai_schema
from kvboost_triton.server.errors import ApiError
from kvboost_triton.server.openai_schema import Function
from kvboost_triton.text.constraint import DraftForm
from kvboost_triton.text.grammar import Guide
from kvboost_triton.text.layouts import AnswerLayout, JsonValue
from kvboost_triton.text.reasoning import HARMONY, Marks
from kvboost_triton.tool_parsers.calls import Markup
from kvboost_triton.tool_parsers.drafts import TrailingCalls
from kvboost_triton.tool_parsers.scanner import Reading, Scanner

_SPACE = r"[ \n]"
_NO_ARGUMENTS = {"additionalProperties": False}
# Each of these ends where the arguments of a call begin.
_REST_OF_HEADER = r"((?!<\|message\|>).)*<\|message\|>$"
_CHANNEL_CALL = r"to=(functions\.)?(?P<name>[^\s<]++)" + _REST_OF_HEADER
_ANY_CHANNEL_CALL = r"to=(?!(self|user)[\s<])" + _REST_OF_HEADER
_LLAMA3_CALL = r'"name": ?"(?P<name>[^"]*)", ?"parameters":$'


def _answer_value(response_format: openai_schema.ResponseFormat | None) -> JsonValue | None:
    wanted = response_format.wanted if response_format else None
    if not response_format or wanted is None:
        return None
    given = response_format.json_schema
    return JsonValue(wanted, strict=not given or given.strict is not False)


def format_guide(response_format: openai_schema.ResponseFormat | None) -> Guide | None:
    """Return the guide that enforces the response format of a request without tools, if it has one."""
    value = _answer_value(response_format)
    return Guide(AnswerLayout(value)) if value else None


class _BareAfterThinking(tool_parsers.Bare):
    """Parses calls that a grammar has made JSON, and those in the thinking, which have the model's own form."""

    def __init__(self, schemas: tool_parsers.Tools, style: type[tool_parsers.Hermes]) -> None:
        super().__init__(schemas)
        self._own = style(schemas)
        self._own.body_starts = ()  # the constraint looks for a call only from its mark
        self.MARKS = (*self.MARKS, *style.MARKS)

    def read_thinking(self, scanner: Scanner) -> Reading[None]:
        return self._own.read_thinking(scanner)

    def last_calls(self, thinking: str) -> list[str]:
        """Return, as JSON, the calls that would be made if the turn ended after this thinking."""
        trailing = TrailingCalls()
        for segment in Scanner(self.read_thinking).feed(thinking, True):
            trailing.add(segment)
        calls = [held.call["function"] for held in trailing.as_calls() if isinstance(held, Markup) and held.call]
        return [
            f'{{"name": {json.dumps(call["name"], ensure_ascii=False)}, "arguments": {call["arguments"]}}}'
            for call in calls
        ]


class Toolset(NamedTuple):
    """Holds the tools that a request may call, and how the model writes calls and thinking."""

    functions: list[Function]  # those that may be called
    style: type[tool_parsers.Parser] | None  # in which the model writes calls
    marks: Marks | None
    is_forced: bool  # tool_choice requires a call
    is_parallel: bool
    answer_value: JsonValue | None  # from response_format

    @classmethod
    def of(cls, body: openai_schema.Chat, style: type[tool_parsers.Parser] | None, marks: Marks | None) -> Toolset:
        choice = body.tool_choice
        is_parallel = body.parallel_tool_calls and (style or tool_parsers.Parser).PARALLEL
        functions = [] if choice == "none" else [tool.function for tool in body.tools or ()]
        if isinstance(choice, openai_schema.NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
            is_parallel = False
        answer = _answer_value(body.response_format)
        toolset = cls(functions, style, marks, choice not in ("auto", "none"), is_parallel, answer)
        if toolset.is_forced and not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not among the tools", "tool_choice")
        if functions and not (style or marks is HARMONY or toolset.is_all_json):
            why = 'no parser knows the tool calls of this model, so set tool_choice to "required" or name a tool'
            raise errors.unsupported("tools", why)
        return toolset

    @property
    def answer(self) -> dict[str, Any] | None:
        """Return the schema of an answer that is not a tool call."""
        return self.answer_value.schema if self.answer_value else None

    @property
    def is_all_json(self) -> bool:
        """Return whether a grammar constrains everything after the thinking."""
        return self.is_forced or self.answer is not None

    @property
    def schemas(self) -> tool_parsers.Tools:
        return {function.name: function.parameters or {} for function in self.functions}

    @property
    def _draft_style(self) -> type[tool_parsers.Hermes] | None:
        """Return the style of the calls that may replace a JSON answer, if the model ends its turn while thinking."""
        may_draft = self.is_all_json and self.functions and self.marks not in (None, HARMONY)
        return self.style if may_draft and self.style and issubclass(self.style, tool_parsers.Hermes) else None

    def parser(self) -> tool_parsers.Parser:
        if self._draft_style:
            return _BareAfterThinking(self.schemas, self._draft_style)
        style = tool_parsers.Bare if self.is_all_json else self.style
        parser = style(self.schemas) if style and self.functions else tool_parsers.Parser()
        if any(function.strict for function in self.functions):
            parser.body_starts = ()  # the grammar begins only at the mark
        return parser

    def guide(self) -> Guide | None:
        """Return the guide for the answers, if they need one. This reads no schema, so it may run on the event loop.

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
        return Guide(whole, self._calls(whole, arguments), self._draft_form())

    def _draft_form(self) -> DraftForm | None:
        style = self._draft_style
        if not style:
            return None
        endings = (style.CLOSE,) if style.CLOSE else ("}", "]")
        return DraftForm(style.OPEN, endings, _BareAfterThinking(self.schemas, style).last_calls)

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
        if self.marks is HARMONY or self.style is tool_parsers.Llama3:
            start = _CHANNEL_CALL if self.marks is HARMONY else _LLAMA3_CALL
            return [(start, _by_name([value for value in arguments if value.strict]))]
        opening = re.escape(getattr(self.style, "OPEN", ""))
        return [(opening, {"": AnswerLayout(tools=arguments, before=_SPACE, any_name=True)})]


def _by_name(arguments: list[JsonValue]) -> dict[str, AnswerLayout]:
    return {str(value.tool): AnswerLayout(value, before=_SPACE) for value in arguments}
