"""Reads a chat template that a user gives, and finds out whether a template shows the user's message."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvboost_triton.user_input import user_text

ChatTemplate = str | dict[str, str]  # one template, or several by their names
Message = Mapping[str, Any]
Render = Callable[[Sequence[Message]], str | None]  # None where the template refuses the messages
DROPS_MESSAGE = (
    "leaves the user's message out of the prompt. A chat template is Jinja that prints each message, as in "
    "{% for message in messages %}{{ message.content }}{% endfor %}"
)
_PROBE_OPENINGS = (
    (),
    ("system",),
    ("user", "assistant"),
)  # the roles before the user's message, in the chats that are tried
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "forecast", "description": "Rain.", "parameters": {"type": "object", "properties": {}}},
    }
]
_PROBE_DOCUMENTS = [{"title": "Weather", "text": "It rains."}]
# An object that has the key, in JSON's quotes or Python's. No Jinja tag begins with a brace and a quote.
_MEANT_AS_JSON = re.compile(r"""\s*\{\s*(["'].*)?["']chat_template["']""", re.DOTALL)


def from_file(path: str) -> ChatTemplate:
    """Return the checked template in a Jinja file, a chat_template.json or a tokenizer_config.json."""
    text = user_text.read(path)
    if path.lower().endswith(".json"):
        return checked(_in_json(user_text.parse_json(text, path), path), path)
    # After a tag Jinja drops two line breaks, or all white space if the tag ends in a dash.
    body = text.rstrip()
    if body.endswith("%}") and not body.endswith("-%}") and text[len(body) :] not in ("", "\n", "\n\n"):
        message = f"{path} ends in blank lines or spaces, which go into every prompt: remove them unless they are meant"
        warnings.warn(message, stacklevel=2)
    return from_text(text, path)


def from_text(text: str, source: str) -> ChatTemplate:
    """Return the checked template in a text, which is Jinja or the JSON that transformers keeps it in."""
    try:
        stored = user_text.parse_json(text, source)
    except ValueError:
        if _MEANT_AS_JSON.match(text):
            raise
        return checked(text, source)
    return checked(_in_json(stored, source), source)


def _in_json(stored: Any, source: str) -> ChatTemplate:
    template = stored.get("chat_template") if isinstance(stored, dict) else stored
    if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
        template = {entry.get("name"): entry.get("template") for entry in template}
    if not isinstance(template, str | dict):
        raise ValueError(f'{source} is JSON with no "chat_template" in it: give the model\'s chat_template.jinja')
    return template


def checked(template: ChatTemplate, source: str) -> ChatTemplate:
    """Refuse a template, or any of several, that is empty, is not Jinja, or leaves out the user's message."""
    named = template if isinstance(template, dict) else {"default": template}
    if "default" not in named or not all(isinstance(text, str) for text in named.values()):
        raise ValueError(f'{source} has several templates, so each must be a string and one must be named "default"')
    _check(named["default"], source, [{}])
    # The others are made for tools or documents, and may show nothing without them.
    tools = {"tools": PROBE_TOOLS}
    documents = {"documents": _PROBE_DOCUMENTS}
    for name, text in named.items():
        if name != "default":
            _check(text, f'the template "{name}" in {source}', [tools | documents, tools, documents, {}])
    return template


def _check(text: str, source: str, variable_sets: Sequence[Mapping[str, Any]]) -> None:
    """Refuse one template that is empty, is not Jinja, or leaves out the user's message.

    It leaves the message out if it renders with the first set of variables, and shows the message with no set.
    """
    if not text.strip():
        raise ValueError(f"{source} is empty: write a Jinja template in it, or leave it out to use the model's own")
    renders = [functools.partial(_render, text, source, variables) for variables in variable_sets]
    if drops_message(renders[0]) and not any(any(_shows_message(render)) or needs_parts(render) for render in renders):
        raise ValueError(f"{source} {DROPS_MESSAGE}")


def _render(text: str, source: str, variables: Mapping[str, Any], messages: Sequence[Message]) -> str | None:
    import jinja2
    from transformers.utils.chat_template_utils import render_jinja_template

    chats: Any = [list(messages)]
    try:
        return render_jinja_template(
            chats, chat_template=text, add_generation_prompt=True, bos_token="", eos_token="", **variables
        )[0][0]
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{source} is not valid Jinja: mend line {error.lineno} ({error.message})") from None
    except Exception:  # a template is a program, and this one may need variables that only a request has
        return None


def _shows_message(render: Render) -> list[bool]:
    """Return, for each probe chat that a template accepts, whether its last message affects the prompt."""
    shown = []
    for roles in _PROBE_OPENINGS:
        opening = [{"role": role, "content": "Hello."} for role in roles]
        first, second = (render([*opening, {"role": "user", "content": text}]) for text in ("Rain?", "Any snow?"))
        if first is not None:
            shown.append(first != second)
    return shown


def drops_message(render: Render) -> bool:
    """Return whether a template accepts some of the probe chats, and shows the user's message in none."""
    shown = _shows_message(render)
    return bool(shown) and not any(shown)


def needs_parts(render: Render) -> bool:
    """Return whether a template shows a message only if its content is a list of parts, as some vision models' do."""
    return not any(_shows_message(render)) and any(_shows_message(lambda messages: render(as_parts(messages))))


def as_parts(messages: Sequence[Message]) -> list[Message]:
    """Turn each content that is a string into a list of one text part."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def without_byte_order_mark(template: Any) -> Any:
    """Drop the byte-order mark that transformers keeps when it reads a model's chat_template.jinja."""
    if isinstance(template, dict):
        return {name: without_byte_order_mark(text) for name, text in template.items()}
    return template.removeprefix(user_text.BYTE_ORDER_MARK) if isinstance(template, str) else template
