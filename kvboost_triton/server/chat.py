"""The one chat that every route's is translated into: its messages, its options, and how its answer is read."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from kvboost_triton import tool_parsers
from kvboost_triton.results import Progress
from kvboost_triton.server import openai_schema, tool_choice
from kvboost_triton.server.service import Service
from kvboost_triton.server.tool_choice import RestrictedReader
from kvboost_triton.server.toolset import Toolset
from kvboost_triton.text import chat_template, reasoning, roles
from kvboost_triton.tool_parsers.answers import ChannelReader, Reader

_EFFORTS = get_args(openai_schema.Effort)
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
_ASKS_ABOUT_THINKING = {"enable_thinking", "thinking", "reasoning_effort"}
_BANNED = -100.0  # as a logit_bias


class ChatTurn(NamedTuple):
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    reader: Callable[[Progress], Reader | RestrictedReader]


def _shorten_ids(message: dict[str, Any]) -> None:
    """Mistral's template wants nine letters and digits."""
    for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
        if key in holder and not re.fullmatch("[A-Za-z0-9]{9}", holder[key]):
            holder[key] = hashlib.sha256(holder[key].encode(errors="replace")).hexdigest()[:9]


class Chats:
    def __init__(self, service: Service) -> None:
        self._service = service
        tokenizer = service.engine.tokenizer
        self._template = reasoning.template_text(tokenizer.chat_template)
        self._marks = reasoning.marks_of(tokenizer)
        self._has_channels = self._marks is reasoning.HARMONY
        probe = chat_template.Conversation(tokenizer, [chat_template.question("?")], {})
        is_blind = probe._replace(arguments={"tools": [_TOOL]}).is_blind_to(tools=None)
        self._style = (
            tool_parsers.Hermes if is_blind else tool_parsers.style_of(self._template)
        )  # the engine then offers them so
        self._call_token = tokenizer.get_added_vocab().get(getattr(self._style, "OPEN", None))
        self._role_order = roles.RoleOrder.of(probe)
        self._splits_calls = self._style is tool_parsers.Gemma or roles.drops_text_beside_calls(probe)
        efforts = (one for one in _EFFORTS if probe.tried(reasoning_effort=one, enable_thinking=one != "none"))
        self._efforts = ["low", "medium", "high"] if self._has_channels else list(efforts)

    def messages(self, given: list[openai_schema.Message]) -> list[dict[str, Any]]:
        """With system messages, earlier thinking and calls as this model's template wants them."""
        messages = self._role_order.fit(openai_schema.for_template(given))
        if self._splits_calls:
            messages = [one for message in messages for one in roles.split_text_from_calls(message)]
        for message in messages:
            thought = None if "reasoning_content" in self._template else message.get("reasoning_content")
            if thought and self._has_channels:
                both = message.get("tool_calls") and message["content"]  # which its template refuses
                message.update({"thinking": f"{thought}\n{both}", "content": ""} if both else {"thinking": thought})
            elif thought:
                message["reasoning"] = thought
            if self._style is tool_parsers.Mistral:
                _shorten_ids(message)
        return messages

    def turn(self, body: openai_schema.Chat, addressed: dict[str, Any], separates: bool = False) -> ChatTurn:
        options: dict[str, Any] = (
            body.options() | addressed | {"literal_messages": self._service.settings.literal_messages}
        )
        variables = options["chat_template_kwargs"]
        if self._efforts and variables.get("reasoning_effort") in _EFFORTS:
            variables["reasoning_effort"] = self._nearest(variables["reasoning_effort"])
        allowed = tool_choice.allowed_names(body)
        if body.tools and allowed == frozenset() and self._call_token is not None:  # so the model answers in words
            options["logit_bias"] = (options["logit_bias"] or {}) | {str(self._call_token): _BANNED}
        toolset = Toolset.of(tool_choice.with_allowed_tools(body), self._style, self._marks)
        options["json_schema"] = toolset.guide()
        separates = (
            separates
            or self._service.settings.separates_thinking
            or toolset.is_all_json
            or self._marks not in (None, reasoning.THINK)
            or not _ASKS_ABOUT_THINKING.isdisjoint(variables)
        )

        def reader(progress: Progress) -> Reader | RestrictedReader:
            most_calls = None if toolset.is_parallel else 1
            if allowed is None:
                return self._reader(toolset, separates, progress, most_calls)
            return RestrictedReader(self._reader(toolset, separates, progress, None), allowed, most_calls)

        return ChatTurn(self.messages(body.messages), options, reader)

    def _reader(self, toolset: Toolset, separates: bool, progress: Progress, most_calls: int | None) -> Reader:
        spelling = self._service.spelling
        parser = toolset.parser()
        is_open = progress.opens_thinking
        if self._has_channels:
            return ChannelReader(spelling, parser, toolset.schemas, is_open, most_calls, toolset.is_all_json)
        return Reader(spelling, parser, self._marks or reasoning.THINK, is_open, separates, most_calls)

    def _nearest(self, effort: str) -> str:
        """The level nearest to it that the template takes. One that thinks is never made one that does not."""
        levels = [level for level in self._efforts if level != "none" or effort == "none"] or self._efforts
        return min(reversed(levels), key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))
