"""The one chat that every route's is translated into: its messages, its grammar, and how its answer is read."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

from kvboost_triton.results import Progress
from kvboost_triton.server import errors, schema, tools
from kvboost_triton.server.errors import ApiError
from kvboost_triton.server.reading import ChannelReader, Reader
from kvboost_triton.server.schema import Function
from kvboost_triton.server.service import Service
from kvboost_triton.text import template, thinking
from kvboost_triton.text.grammar import AFTER_THINKING, Guide, json_grammar

_SPACE, _SIGNS, _EFFORTS = r"[ \n]", ("\ue000", "\ue001"), get_args(schema.Effort)
_ASKS_ABOUT_THINKING = {"enable_thinking", "thinking", "reasoning_effort"}


class ChatTurn(NamedTuple):
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    reader: Callable[[Progress], Reader]


def _nested(value: Any, name: str) -> Any:
    """A schema whose own references still hold where it stands under `$defs` as `name`."""
    if isinstance(value, list):
        return [_nested(item, name) for item in value]
    if not isinstance(value, dict):
        return value
    inner = {key: _nested(item, name) for key, item in value.items()}
    is_local = isinstance(reference := value.get("$ref"), str) and reference.startswith("#")
    return inner | ({"$ref": f"#/$defs/{name}{value['$ref'][1:]}"} if is_local else {})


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


def _one_system(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join the leading system messages, and make each later one a part of the user's turn."""
    leading = list(itertools.takewhile(lambda one: one["role"] == "system", messages))
    joined = [{**leading[0], "content": "\n\n".join(one["content"] for one in leading)}] if leading else []
    for _, group in itertools.groupby(messages[len(leading) :], lambda one: one["role"] in ("user", "system")):
        run = list(group)
        has_system = any(one["role"] == "system" for one in run)
        joined += [{"role": "user", "content": "\n\n".join(one["content"] for one in run)}] if has_system else run
    return joined


def _text_before_calls(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Gemma's template would put it after their results, and end the turn there."""
    if message.get("tool_calls") and message["content"]:
        yield {"role": message["role"], "content": message["content"]}
        message["content"] = ""
    yield message


class Chats:
    def __init__(self, service: Service) -> None:
        self._service, tokenizer = service, service.engine.tokenizer
        self._template, self._marks = thinking.template_text(tokenizer.chat_template), thinking.marks_of(tokenizer)
        offer = {"tools": [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]}
        is_blind = template.Conversation(tokenizer, [template.question("?")], offer).is_blind_to(tools=None)
        self._style = tools.Hermes if is_blind else tools.style_of(self._template)  # the engine then offers them so
        self._has_channels = self._marks is thinking.HARMONY
        probe = template.Conversation(tokenizer, [ask := template.question("?")], {})
        first, second = ({"role": "system", "content": text} for text in _SIGNS)
        shown = probe.tried([first, second, ask]), probe.tried([first, ask, second])
        self._takes_systems = all(sign in (text or "") for sign in _SIGNS for text in shown)
        takes = (
            effort for effort in _EFFORTS if probe.tried(reasoning_effort=effort, enable_thinking=effort != "none")
        )
        self._efforts = ["low", "medium", "high"] if self._has_channels else list(takes)

    def messages(self, given: list[schema.Message]) -> list[dict[str, Any]]:
        """With system messages, earlier thinking and calls as this model's template wants them."""
        messages = schema.for_template(given)
        messages = messages if self._takes_systems else _one_system(messages)
        if self._style is tools.Gemma:
            messages = [one for message in messages for one in _text_before_calls(message)]
        for message in messages:
            if (thought := message.get("reasoning_content")) and self._has_channels:
                both = message.get("tool_calls") and message["content"]  # which its template refuses
                message.update({"thinking": f"{thought}\n{both}", "content": ""} if both else {"thinking": thought})
            elif thought and "reasoning_content" not in self._template:
                message["reasoning"] = thought
            if self._style is tools.Mistral:
                for holder, key in [
                    (message, "tool_call_id"),
                    *((call, "id") for call in message.get("tool_calls", ())),
                ]:
                    if key in holder and not re.fullmatch("[A-Za-z0-9]{9}", holder[key]):
                        holder[key] = hashlib.sha256(holder[key].encode(errors="replace")).hexdigest()[:9]
        return messages

    def turn(self, body: schema.Chat, addressed: dict[str, Any], separates: bool = False) -> ChatTurn:
        options = body.options() | addressed
        if self._efforts and (effort := options["chat_template_kwargs"].get("reasoning_effort")) in _EFFORTS:
            options["chat_template_kwargs"]["reasoning_effort"] = self._nearest(effort)
        options["literal_messages"] = self._service.settings.literal_messages
        functions, choice = [tool.function for tool in body.tools or ()] if options["tools"] else [], body.tool_choice
        if isinstance(choice, schema.NamedTool):
            functions = [function for function in functions if function.name == choice.function.name]
        is_forced, answer = choice not in ("auto", "none"), options["json_schema"]
        if is_forced and not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not among the tools", "tool_choice")
        style = (
            tools.Bare
            if functions and (is_forced or answer is not None)
            else self._style
            if functions
            else tools.Parser
        )
        if not (style or self._has_channels):
            raise errors.unsupported(
                "tools",
                "this model writes calls in a style that is not known, but can be made to call one with tool_choice",
            )
        parallel = (
            body.parallel_tool_calls
            and not isinstance(choice, schema.NamedTool)
            and (self._style or tools.Parser).PARALLEL
        )
        with errors.refusing():
            options["json_schema"] = self._guide(functions, is_forced, parallel, answer) or answer
        separates |= self._service.settings.separates_thinking or answer is not None or is_forced
        separates |= self._marks not in (None, thinking.THINK) or not _ASKS_ABOUT_THINKING.isdisjoint(
            options["chat_template_kwargs"]
        )
        known, spelling = {one.name: one.parameters or {} for one in functions}, self._service.spelling

        def reader(progress: Progress) -> Reader:
            parser, most_calls = (style or tools.Parser)(known), None if parallel else 1
            if self._has_channels:
                return ChannelReader(
                    spelling, parser, known, progress.opens_thinking, most_calls, is_forced or answer is not None
                )
            return Reader(
                spelling, parser, self._marks or thinking.THINK, progress.opens_thinking, separates, most_calls
            )

        return ChatTurn(self.messages(body.messages), options, reader)

    def _nearest(self, effort: str) -> str:
        """The level nearest to it that the template takes. One that thinks is never made one that does not."""
        levels = [level for level in self._efforts if level != "none" or effort == "none"] or self._efforts
        return min(reversed(levels), key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))

    def _guide(
        self, functions: list[Function], is_forced: bool, parallel: bool, answer: dict[str, Any] | None
    ) -> Guide | None:
        """A forced call is plain JSON. A strict one is held to its schema from where the model begins it."""
        try:
            whole, lenient = None, answer is None and not any(one.strict for one in functions)
            if functions and (is_forced or answer is not None):
                whole = json_grammar(
                    _calls_schema(functions, is_forced, None if is_forced else answer),
                    AFTER_THINKING if self._marks else "",
                    is_forced and parallel,
                    lenient,
                )
            if self._has_channels or (self._style is tools.Llama3 and not whole):
                start = (
                    r"to=(functions\.)?{}(?=[\s<]).*<\|message\|>$"
                    if self._has_channels
                    else r'"name": ?"{}", ?"parameters":$'
                )
                held = (one for one in functions if one.strict or whole)
                calls = [
                    (
                        start.format(re.escape(one.name)),
                        json_grammar(_arguments(one, one.strict or is_forced), _SPACE, lenient=not one.strict),
                    )
                    for one in held
                ]
            elif not whole and any(one.strict for one in functions):
                calls = [
                    (re.escape(getattr(self._style, "OPEN", "")), json_grammar(_calls_schema(functions, False), _SPACE))
                ]
            else:
                calls = []
        except RecursionError:
            raise ValueError("a tool's schema is nested too deeply") from None
        return Guide(whole, calls) if whole or calls else None
