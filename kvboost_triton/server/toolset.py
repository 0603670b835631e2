"""The tools that one request offers: the grammars that hold their calls, and the parser that reads them."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvboost_triton.server import errors, schema, tools
from kvboost_triton.server.errors import ApiError
from kvboost_triton.server.schema import Function
from kvboost_triton.text import unions
from kvboost_triton.text.grammar import AFTER_THINKING, Guide, json_grammar
from kvboost_triton.text.thinking import HARMONY, Marks

_SPACE = r"[ \n]"
# Where the arguments of the function {} begin.
_CHANNEL_CALL, _LLAMA3_CALL = r"to=(functions\.)?{}(?=[\s<]).*<\|message\|>$", r'"name": ?"{}", ?"parameters":$'
_ANY_CHANNEL_CALL = r"to=(?!(self|user)[\s<])((?!<\|message\|>).)*<\|message\|>$"


def _nested(value: Any, name: str) -> Any:
    """A schema whose own references still hold where it stands under `$defs` as `name`."""
    value = json.loads(json.dumps(value))  # a copy in which no part stands twice
    for part in unions.subschemas(value):
        if isinstance(reference := part.get("$ref"), str) and reference.startswith("#"):
            part["$ref"] = f"#/$defs/{name}{reference[1:]}"
    return value


def _arguments(function: Function, enforced: bool) -> dict[str, Any]:
    return {"type": "object", **((function.parameters or {"additionalProperties": False}) if enforced else {})}


def _calls_schema(
    functions: Sequence[Function], enforced: bool, answer: dict[str, Any] | None = None
) -> dict[str, Any]:
    """A call of any of these functions, or else an `answer`."""
    schemas = {f"f{number}": _arguments(one, enforced or one.strict) for number, one in enumerate(functions)}
    options: list[dict[str, Any]] = [
        {
            "type": "object",
            "properties": {"name": {"const": function.name}, "arguments": {"$ref": f"#/$defs/{name}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name, function in zip(schemas, functions, strict=True)
    ]
    if answer is not None:
        schemas["answer"], options = answer, [*options, {"$ref": "#/$defs/answer"}]
    return {"anyOf": options, "$defs": {name: _nested(one, name) for name, one in schemas.items()}}


class Toolset(NamedTuple):
    functions: list[Function]  # those that may be called
    style: type[tools.Parser] | None  # the model's own
    marks: Marks | None
    is_forced: bool
    is_parallel: bool
    answer: dict[str, Any] | None  # the schema of an answer that is no call

    @classmethod
    def of(cls, body: schema.Chat, style: type[tools.Parser] | None, marks: Marks | None) -> Toolset:
        choice, is_parallel = body.tool_choice, body.parallel_tool_calls and (style or tools.Parser).PARALLEL
        functions = [] if choice == "none" else [tool.function for tool in body.tools or ()]
        if isinstance(choice, schema.NamedTool):
            functions, is_parallel = [one for one in functions if one.name == choice.function.name], False
        answer = body.response_format.wanted if body.response_format else None
        made = cls(functions, style, marks, choice not in ("auto", "none"), is_parallel, answer)
        if made.is_forced and not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not among the tools", "tool_choice")
        if functions and not (style or marks is HARMONY or made.is_all_json):
            why = "this model writes calls in a style that is not known, but can be made to call one with tool_choice"
            raise errors.unsupported("tools", why)
        return made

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
        """A forced call is plain JSON. A strict one is held to its schema from where the model begins it."""
        try:
            whole = self._whole() if self.functions and self.is_all_json else None
            calls = self._calls(whole)
        except RecursionError:
            raise ValueError("a tool's schema is nested too deeply") from None
        return Guide(whole, calls) if whole or calls else None

    def _whole(self) -> str:
        return json_grammar(
            _calls_schema(self.functions, self.is_forced, None if self.is_forced else self.answer),
            before=AFTER_THINKING if self.marks else "",
            more=self.is_forced and self.is_parallel,
            lenient=self.answer is None and not any(one.strict for one in self.functions),
        )

    def _calls(self, whole: str | None) -> list[tuple[str, str]]:
        strict = [one for one in self.functions if one.strict]
        if self.marks is HARMONY and whole:  # a message to any other recipient has to name a function in its body
            return [*(self._call(_CHANNEL_CALL, one) for one in self.functions), (_ANY_CHANNEL_CALL, whole)]
        if whole or not strict:
            return []
        if self.marks is HARMONY or self.style is tools.Llama3:
            return [self._call(_CHANNEL_CALL if self.marks is HARMONY else _LLAMA3_CALL, one) for one in strict]
        opening = re.escape(getattr(self.style, "OPEN", ""))
        return [(opening, json_grammar(_calls_schema(self.functions, False), _SPACE))]

    def _call(self, start: str, function: Function) -> tuple[str, str]:
        arguments = _arguments(function, function.strict or self.is_forced)
        return start.format(re.escape(function.name)), json_grammar(arguments, _SPACE, lenient=not function.strict)
