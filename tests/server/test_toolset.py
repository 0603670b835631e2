"""Grammars and parsers together, on a model that says its script as far as the grammar lets it."""

import copy
import json
import types

import pytest

from kvboost_triton.server import schema
from kvboost_triton.server.chats import Chats
from kvboost_triton.server.spelling import Spelling
from tests import tiny

TURNS = "{{ tools | tojson }}{% for one in messages %}{{ one.role }}: {{ one.content }}</s>{% endfor %}"
CHANNEL_MARKS = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
TOWN = {"properties": {"town": {"const": "Oslo"}}, "required": ["town"], "additionalProperties": False}


def call_to(town):
    return f"<tool_call>{json.dumps({'name': 'rain', 'arguments': {'town': town}})}</tool_call>"


@pytest.fixture
def towns_called(make_engine):
    def run(template, script, strict=False, **body):
        tokenizer = copy.deepcopy(tiny.TOKENIZER)
        tokenizer.add_tokens(CHANNEL_MARKS, special_tokens=True)
        tokenizer.chat_template = template
        engine = make_engine(tiny.model("llama", eos_token_id=257, vocab_size=len(tokenizer)), tokenizer)
        settings = types.SimpleNamespace(literal_messages=True, separates_thinking=False)
        chats = Chats(types.SimpleNamespace(engine=engine, settings=settings, spelling=Spelling(tokenizer)))
        tools = [{"type": "function", "function": {"name": "rain", "parameters": TOWN, "strict": strict}}]
        body = {"messages": [{"role": "user", "content": "Is </think> or <think> a tag?"}], "tools": tools} | body
        turn, said = chats.turn(schema.Chat.model_validate(body | {"temperature": 0, "max_tokens": 200}), {}), []
        tokens = [*tokenizer.encode(script), 257]

        def say(_, scores):
            scores[0, tokens[min(len(said), len(tokens) - 1)]] += 1000
            said.append(None)
            return scores

        generation = engine.submit(turn.messages, **turn.options, logits_processor=say)
        assert generation.result().finish_reason == "stop"
        reader, pieces = turn.reader(generation._progress), generation._channel.pieces
        calls = [part["function"] for piece in [*pieces, None] for part in reader.read(piece) if isinstance(part, dict)]
        return [json.loads(call["arguments"])["town"] for call in calls]

    return run


@pytest.mark.parametrize("condition", ["add_generation_prompt", "true"])
@pytest.mark.parametrize(("header", "towns"), [("<think>", ["Bergen"]), ("", ["Rome", "Bergen"])])
def test_a_call_in_thinking_that_the_template_opened_is_no_call(condition, header, towns, towns_called):
    template = "{# <think><tool_call> #}" + TURNS + f"{{{{ 'assistant: {header}' if {condition} }}}}"
    assert towns_called(template, f"{call_to('Rome')}</think>{call_to('Bergen')}") == towns


@pytest.mark.parametrize(("strict", "towns"), [(False, ["Rome"]), (True, [])])
def test_a_call_with_no_opening_tag_does_not_get_past_a_strict_schema(strict, towns, towns_called):
    script = "<function=rain><parameter=town>Rome</parameter></function></tool_call>"
    assert towns_called("{# <tool_call><function= #}" + TURNS, script, strict) == towns


@pytest.mark.parametrize("recipient", ["functions.rain", "functions.other", "browser.search"])
def test_a_required_call_in_channels_is_to_an_offered_function(recipient, towns_called):
    script = f"<|channel|>commentary to={recipient} json<|message|>" + '{"town": "Rome"}'
    template = "{# <|channel|> #}" + TURNS + "{{ '<|start|>assistant' if add_generation_prompt }}"
    assert towns_called(template, script, tool_choice="required", parallel_tool_calls=False) == ["Oslo"]
