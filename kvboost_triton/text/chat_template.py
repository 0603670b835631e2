"""Renders chat messages with a model's template, so that nothing in them is lost."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import json
import os
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import tokenizers

from kvboost_triton.batch import Tokens
from kvboost_triton.options import RequestOptions
from kvboost_triton.text import reasoning, tool_results, tool_schemas
from kvboost_triton.user_input import template_checks

BREAK = "\ufdd0"  # no text has it. Inside a special token's name, it keeps that from being read as the token
_OFFER = (
    "You can call these functions:\n{}\n\nTo call one, write a line like this, and wait for the result:\n"
    '<tool_call>{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}</tool_call>'
)
Message = Mapping[str, Any]


def question(text: str) -> Message:
    return {"role": "user", "content": text}


def _checked(message: Any, index: int) -> Message:
    """Join a message's text parts by line breaks, since most templates take only a string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"chat message {index} must be a dict with a 'role' and a 'content'")
    if message.get("images") or message.get("audio"):
        raise ValueError(f"chat message {index} holds an image or a sound, and only text is taken")
    if not isinstance(parts := message.get("content"), list | tuple):
        if not isinstance(parts, str) and not message.get("tool_calls"):
            raise ValueError(f"the 'content' of chat message {index} must be a string or a list of text parts")
        return message
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f"the 'content' of chat message {index} has a part of type {kind!r}, and only text is taken"
            )
    return {**message, "content": "\n".join(part["text"] for part in parts)}


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key} | {"content": message.get("content") or ""}


def _with_calls_as_text(message: Message) -> Message:
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    lines = [json.dumps({"name": call["name"], "arguments": call["arguments"]}, ensure_ascii=False) for call in calls]
    text = "\n".join(filter(None, [message.get("content"), *(f"<tool_call>{line}</tool_call>" for line in lines)]))
    return {**_without(message, "tool_calls"), "content": text}


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    left = collections.deque(messages)
    while left:
        if len(calls := (message := left.popleft()).get("tool_calls") or ()) < 2:
            yield message
            continue
        results = []
        places = {call.get("id"): place for place, call in enumerate(calls) if call.get("id")}
        while left and left[0]["role"] == "tool":
            results.append(left.popleft())
        turns = [
            {**({"role": message["role"], "content": ""} if at else message), "tool_calls": [call]}
            for at, call in enumerate(calls)
        ]
        placed = [
            *enumerate(turns),
            *((places.get(one.get("tool_call_id"), at), one) for at, one in enumerate(results)),
        ]
        yield from (one for _, one in sorted(placed, key=lambda pair: pair[0]))


def _results_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """As the user's, in one turn with what the user says next to them, since many templates want turns to alternate."""
    for _, group in itertools.groupby(messages, lambda one: one["role"] in ("user", "tool")):
        run = list(group)
        texts = (
            f"<tool_response>{one['content']}</tool_response>" if one["role"] == "tool" else one["content"]
            for one in run
        )
        yield from [question("\n".join(texts))] if any(one["role"] == "tool" for one in run) else run


def _leaves(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_leaves(key, change): _leaves(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_leaves(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _filled(tool: Message) -> Message:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": {**defaults, **tool["function"]}} if "function" in tool else tool


def _malformed(error: Exception) -> ValueError:
    return ValueError(f"a tool or a call must be a dict with a name and arguments ({error!r})")


class Conversation(NamedTuple):
    """Messages that a template shows whole, and its other arguments."""

    tokenizer: Any
    messages: list[Message]
    arguments: dict[str, Any]
    has_breaks: bool = False  # whether a special token in it has been given a `BREAK`
    needs_parts: bool = False  # whether the template reads a content only as a list of parts

    def render(self, reply: bool = False, messages: Sequence[Message] | None = None, **changes: Any) -> str:
        messages = messages or self.messages
        if self.needs_parts:
            messages = template_checks.as_parts(messages)
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=reply, **self.arguments | changes
            )
        except (jinja2.TemplateError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"the model's chat template refused the messages: {error}") from error

    def as_history(self) -> str:
        """As the messages will stand before a question. Some templates refuse them alone, or end them otherwise."""
        try:
            followed = [self.render(False, [*self.messages, question(text)]) for text in "ab"]
        except ValueError:
            return self.render()
        with contextlib.suppress(ValueError):
            if followed[0].startswith(alone := self.render()):
                return alone
        return os.path.commonprefix(followed)  # noqa: RUF071

    def ending(self, prompt: str, continues: bool) -> str:
        """What this chat's prompt has of the assistant's turn."""
        if not (earlier := self.messages[:-1] if continues else self.messages):
            return prompt
        before = self.tried(earlier)
        if before == (self.tried(earlier, reply=True) if continues else prompt):  # it begins that turn unasked
            before = self.tried([*earlier[:-1], {**earlier[-1], "content": f"{earlier[-1].get('content')}\ue000"}])
        return prompt[len(os.path.commonprefix([prompt, before or prompt])) :]  # noqa: RUF071

    def tried(self, messages: Sequence[Message] | None = None, reply: bool = False, **changes: Any) -> str | None:
        """None if the template refuses."""
        with contextlib.suppress(ValueError):
            return self.render(reply, messages, **changes)
        return None

    def is_blind_to(self, **changes: Any) -> bool:
        """Whether the template makes the same text with these changes as without."""
        return (text := self.tried()) is not None and text == self.tried(**changes)

    def with_calls_shown(self) -> Conversation:
        """With calls and results in a form that the template neither refuses nor leaves out."""
        own_text = functools.cache(self.tried)

        def misses(chat: Conversation, strip: Callable[[Message], Message]) -> bool:
            if (less := list(map(strip, chat.messages))) == chat.messages:
                return False
            text = own_text() if chat is self else chat.tried()
            return text is None or text == chat.tried(less)

        chat = self
        if misses(chat, lambda one: {**one, "tool_calls": one["tool_calls"][:1]} if one.get("tool_calls") else one):
            chat = chat._replace(messages=list(_one_call_a_turn(chat.messages)))
        if misses(chat, lambda one: _without(one, "tool_calls") if one.get("tool_calls") else one):
            written = [_with_calls_as_text(one) if one.get("tool_calls") else one for one in self.messages]
            chat = self._replace(messages=written)
        if misses(chat, lambda one: {**one, "content": "?"} if one["role"] == "tool" else one):
            chat = chat._replace(messages=list(_results_as_text(chat.messages)))
        return chat

    def with_tools_as_text(self) -> Conversation:
        """In the system message or, where the template takes none, in the first."""
        offer = _OFFER.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.arguments["tools"]))
        (first, *rest) = self.messages
        plain = self._replace(arguments=self.arguments | {"tools": None})
        with contextlib.suppress(ValueError):
            added = plain._replace(messages=[{"role": "system", "content": offer}, first, *rest])
            if first["role"] != "system" and offer in added.render():
                return added
        parts = (first.get("content") or "", offer)[:: 1 if first["role"] == "system" else -1]
        return plain._replace(messages=[{**first, "content": "\n\n".join(parts)}, *rest])


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special.update(getattr(tokenizer, "all_special_tokens", ()))  # some tokenizers do not mark these
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}

    def chat(self, messages: Sequence[Any], options: RequestOptions) -> Conversation:
        """Check the messages, and write out as text whatever the template would leave out of them."""
        messages = [_checked(message, index) for index, message in enumerate(messages)]
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("this tokenizer has no chat template: give the prompt as a string")
        if taken := self._reserved.intersection(options.chat_template_kwargs or ()):
            raise ValueError(f"chat_template_kwargs is for the template's own variables, and {min(taken)} is not one")
        try:
            messages = list(tool_results.in_call_order(list(map(tool_results.with_failure_shown, messages))))
            tools = list(map(self._with_schema_shown, options.tools))
        except (AttributeError, LookupError, TypeError) as error:
            raise _malformed(error) from None
        except RecursionError:
            raise ValueError("a tool's schema is nested too deeply") from None
        has_breaks = False
        if options.literal_messages:
            messages, tools, has_breaks = self._literal(messages, tools, options.continue_final_message)
        arguments = {**(options.chat_template_kwargs or {}), "tools": tools or None}
        chat = Conversation(self._tokenizer, messages, arguments, has_breaks, self._needs_parts)
        # The request's variables or tools may be what the template was waiting for.
        if self._drops_message and template_checks.drops_message(functools.partial(chat.tried, reply=True)):
            raise ValueError(
                f"the model's chat template {template_checks.DROPS_MESSAGE}. "
                "Give another as chat_template (--chat-template), or give the prompt as a string"
            )
        try:
            if (filled := list(map(_filled, tools))) != tools and chat.tried() is None:
                arguments["tools"] = filled  # some templates want what the APIs leave optional
            chat = chat.with_calls_shown()
        except (AttributeError, LookupError, TypeError) as error:
            raise _malformed(error) from None
        return chat.with_tools_as_text() if options.tools and chat.is_blind_to(tools=None) else chat

    def _render_plainly(self, messages: Sequence[Message]) -> str | None:
        return Conversation(self._tokenizer, list(messages), {}).tried(reply=True)

    @functools.cached_property
    def _needs_parts(self) -> bool:
        return template_checks.needs_parts(self._render_plainly)

    @functools.cached_property
    def _drops_message(self) -> bool:
        return not self._needs_parts and template_checks.drops_message(self._render_plainly)

    def _with_schema_shown(self, tool: Message) -> Message:
        """Rewrite a tool if the template would leave out a part of its schema."""
        if not self._hidden_keywords:
            return tool
        function = tool_schemas.spelt_out(tool.get("function", tool), self._hidden_keywords, self._offering)
        return {**tool, "function": function} if "function" in tool else function

    @functools.cached_property
    def _hidden_keywords(self) -> frozenset[str]:
        return tool_schemas.hidden_keywords(self._offering)

    def _offering(self, function: Message) -> str | None:
        """Render a chat that only offers one function, so that no message has a say in how tools are shown."""
        tools = [{"type": "function", "function": function}]
        return Conversation(self._tokenizer, [question("?")], {"tools": tools}, needs_parts=self._needs_parts).tried()

    def _literal(
        self, messages: list[Message], tools: list[Any], continues: bool
    ) -> tuple[list[Message], list[Any], bool]:
        """Make special tokens text, except in system messages and in an answer that is being continued.

        Also returns whether there were any.
        """
        has_breaks = False
        marks = reasoning.marks_of(self._tokenizer)
        # Templates look for these in an earlier answer.
        kept = (marks.open, marks.close) if marks and marks is not reasoning.HARMONY else ()

        def broken(text: str, but: tuple[str, ...] = ()) -> str:
            nonlocal has_breaks
            changed = self._special_pattern.sub(
                lambda at: at[0] + ("" if text.startswith(but, at.start()) else BREAK), text
            )
            has_breaks |= len(changed) > len(text)
            return changed

        def literal(message: Message) -> Message:
            if message["role"] in ("system", "developer"):
                return message
            if message["role"] != "assistant" or not isinstance(text := message.get("content"), str):
                return _leaves(message, broken)
            content = text if continues and message is messages[-1] else broken(text, kept)
            return _leaves({**message, "content": ""}, broken) | {"content": content}

        try:
            changed = list(map(literal, messages))
            tools = _leaves(tools, broken)
        except RecursionError:
            raise ValueError("a tool or a call's arguments are nested too deeply") from None
        return changed, tools, has_breaks

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        """Matches the first character of each special token, also of one that begins inside another."""
        rests: dict[str, list[str]] = {}
        for name in self._special:
            rests.setdefault(name[0], []).extend([re.escape(name[1:])] if len(name) > 1 else [])
        return re.compile(
            "|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items() if rest) or "(?!)"
        )

    def unescaped(self, text: str) -> str:
        """With each `BREAK` itself, where a template has printed a value as Python or as ASCII."""

        def restored(found: re.Match[str]) -> str:
            around = text[found.start() - 1 : found.start()] + text[found.end() : found.end() + 256]
            return BREAK if self._special_pattern.match(around) else found[0]

        return re.sub(r"\\ufdd0", restored, text)

    def encode_broken(self, text: str) -> Tokens:
        """Tokenise a text with `BREAK`s, as it would be without them if those names were no tokens."""
        return array("i", self._mending.encode_batch([text], add_special_tokens=False)[0].ids)

    @functools.cached_property
    def _mending(self) -> Any:
        """A tokenizer finds its added tokens first, and only then normalises the text between them."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError(
                "a message or a tool holds a special token, which this tokenizer cannot read as text. Remove it or, "
                "if you trust the text, pass literal_messages=False (for the server, --no-literal-messages)"
            )
        state = json.loads(self._tokenizer.backend_tokenizer.to_str())
        steps = filter(None, [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, state["normalizer"]])
        state |= {"normalizer": {"type": "Sequence", "normalizers": list(steps)}, "truncation": None, "padding": None}
        for token in state["added_tokens"]:
            token["normalized"] &= token["content"] not in self._special
        return tokenizers.Tokenizer.from_str(json.dumps(state))
