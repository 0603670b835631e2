"""A client's chat, fitted to what the model's template takes."""

import copy
import types

import pytest

from kvboost_triton.server import schema
from kvboost_triton.server.chats import Chats
from tests import tiny

ANY = "{% for one in messages %}{{ one.content }}{% endfor %}"
ONE_SYSTEM = "{% for one in messages if one.role != 'system' or one == messages[0] %}{{ one.content }}{% endfor %}"


def turn(template, roles=("user",), **body):
    tokenizer = copy.deepcopy(tiny.TOKENIZER)
    tokenizer.chat_template = template
    service = types.SimpleNamespace(
        engine=types.SimpleNamespace(tokenizer=tokenizer),
        settings=types.SimpleNamespace(literal_messages=True, separates_thinking=False),
        spelling=None,
    )
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    return Chats(service).turn(schema.Chat.model_validate({"messages": messages, **body}), {})


def test_system_messages_are_joined_only_where_they_would_be_lost():
    roles = "system", "developer", "user", "system"
    assert [one["content"] for one in turn(ANY, roles).messages] == list("0123")
    assert turn(ONE_SYSTEM, roles).messages == [
        {"role": "system", "content": "0\n\n1"},
        {"role": "user", "content": "2\n\n3"},
    ]


@pytest.mark.parametrize(("asked", "given"), [("none", "none"), ("minimal", "high"), ("high", "high"), ("max", "high")])
def test_an_effort_becomes_the_nearest_that_the_template_takes(asked, given):
    template = "{{ raise_exception('no') if reasoning_effort | default('none') not in ('none', 'high') }}" + ANY
    assert turn(template, reasoning_effort=asked).options["chat_template_kwargs"]["reasoning_effort"] == given


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        (ANY, [("Wait.", True)]),
        ("<|tool_call>{{ tools }}" + ANY, [("Wait.", False), ("", True)]),
        (ANY.replace("one.content", "one.tool_calls or one.content"), [("Wait.", False), ("", True)]),
    ],
)
def test_text_is_parted_from_its_call_where_it_would_be_lost_or_misplaced(template, parts):
    said = {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    assert [(one["content"], "tool_calls" in one) for one in turn(template, messages=[said]).messages] == parts
