"""Tool calls. A real server runs a model whose choice of tokens is scripted."""

import copy
import itertools
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.tool_parsers import Bare, Hermes, Llama3
from tests.support import tiny
from tests.support.clients import client_of

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
OSLO, ROME = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo </tool_call> é", "Rome"))
TAGGED = "".join(f"\n<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in (OSLO, ROME))
BARE = "; ".join(json.dumps({"name": "weather", "parameters": call["arguments"]}) for call in (OSLO, ROME))
MALFORMED = '"arguments": "Oslo"', '"arguments": [1]', '"arguments": {"a": 1e999}', '"args": {"a": 1}'
_CALLS = "{% for call in message.tool_calls %}{{ call.function.arguments.city }}{% endfor %}"
_TURNS = "{% for message in messages %}{{ message.content }}" + _CALLS + "{% endfor %}"
STYLES = {
    "hermes": ("{# <tool_call> #}{{ tools | tojson }}" + _TURNS, "Let me see." + TAGGED, "Let me see."),
    "llama3": ("{# <|start_header_id|>ipython #}{{ tools | tojson }}" + _TURNS, "<|python_tag|>" + BARE, None),
}
SCRIPTED = """
import json, os, sys
from kvboost_triton.cli import main
from kvboost_triton.runtime.request import Request
script, accept = json.loads(os.environ["SCRIPT"]), Request.accept
Request.accept = lambda request, choice: accept(request, choice._replace(token=script[len(request.channel.pieces)]))
main(["serve", *sys.argv[1:]])
"""


def parsed(style, pieces):
    parser = style({"weather": {}})
    parts = [part for piece in pieces for part in parser.feed(piece, False)] + list(parser.feed("", True))
    calls = [json.loads(part["function"]["arguments"]) for part in parts if isinstance(part, dict)]
    return "".join(part for part in parts if isinstance(part, str)), calls


@pytest.mark.parametrize(
    ("style", "text", "content", "count"),
    [
        (Hermes, f"Well. {TAGGED}\n", "Well.", 2),
        (Hermes, TAGGED.removesuffix("</tool_call>"), "", 2),
        (Hermes, "a <tool b \n", None, 0),
        (Hermes, 'x <tool_call>{"name": "<its name>"}</tool_call> y', None, 0),
        (Hermes, 'x <tool_call>{"name": "weather", "argu', None, 0),
        (Hermes, f"Strip the <think> tag. {TAGGED}\nB", "Strip the <think> tag.\nB", 2),
        (Hermes, f"Sure. <think>I could write{TAGGED}, or <tool_call></think>No.", None, 0),
        (Hermes, f"Sure.\n<think>I could write{TAGGED}", None, 0),
        (Hermes, f"Sure. <think>Maybe{TAGGED} but no", None, 0),
        (Hermes, f"It has:\n```\n<think>\n```{TAGGED}", "It has:\n```\n<think>\n```", 2),
        (Hermes, f"So <think>{TAGGED}</think>A {TAGGED}\nB", f"So <think>{TAGGED}</think>A\nB", 2),
        (Bare, f"{json.dumps(OSLO)}\n{{", "{", 1),
        *((Hermes, f'<tool_call>{{"name": "weather", {rest}}}</tool_call>', None, 0) for rest in MALFORMED),
        (Llama3, f" {BARE}", "", 2),
        (Llama3, '{"answer": 42}', None, 0),
        (Llama3, '{"name": "Ada"}', None, 0),
        (Bare, '{"name": "Ada", "arguments": {}} ', None, 0),
        (Hermes, f"Write `<tool_call>{json.dumps(ROME)}` and close it.", None, 0),
        (Hermes, f"<tool_call>[{json.dumps(OSLO)}, {json.dumps(ROME)}]</tool_call>", "", 2),
        (Hermes, f"<tool_call>{json.dumps(OSLO)}}}</tool_call>", "", 1),
        (Hermes, f"<tool_call>{json.dumps(OSLO)[:-1]}</tool_call>", "", 1),
        (Hermes, f'<tool_call>{{"a": "b}}</tool_call>{TAGGED}', '<tool_call>{"a": "b}</tool_call>', 2),
        (Llama3, f"Like this: {BARE}", None, 0),
    ],
)
@given(st.data())
def test_however_the_text_is_cut(style, text, content, count, data):
    cuts = [0, *sorted(data.draw(st.sets(st.integers(0, len(text))))), len(text)]
    pieces = [text[start:stop] for start, stop in itertools.pairwise(cuts)]
    assert parsed(style, pieces) == (
        text if content is None else content,
        [OSLO["arguments"], ROME["arguments"]][:count],
    )


@pytest.mark.parametrize("style", STYLES)
def test_a_round_trip(style, tmp_path, serving):
    (template, script, content) = STYLES[style]
    tokenizer = copy.deepcopy(tiny.TOKENIZER)
    tokenizer.chat_template = template
    count = 2 if style == "hermes" else 1
    tokenizer.add_tokens(["<tool_call>", "<|python_tag|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    tiny.model("llama", eos_token_id=257).save_pretrained(tmp_path)
    flags = ("--model", tmp_path, "--model-name", "tiny")
    command = [sys.executable, "-c", SCRIPTED]
    with (
        serving(*flags, command=command, SCRIPT=str([*tokenizer.encode(script), 257])) as server,
        client_of(server) as client,
    ):
        request = {"model": "tiny", "messages": [{"role": "user", "content": "Is it warm?"}], "tools": TOOLS}
        whole = client.chat.completions.create(**request)
        with client.chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in whole.choices, streamed.choices:
            calls = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", content)
            assert [
                {"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in calls
            ] == [
                OSLO,
                ROME,
            ][:count]
            assert len({call.id for call in calls}) == count
        assert whole.usage.prompt_tokens == len(json.dumps(TOOLS) + "Is it warm?")

        replies = [choice.message, {"role": "tool", "tool_call_id": calls[0].id, "content": "cold"}]
        again = client.chat.completions.create(
            **{**request, "messages": request["messages"] + replies}, parallel_tool_calls=False
        )
        added = f"{content or ''}{OSLO['arguments']['city']}{'Rome' * (count - 1)}cold".encode()
        assert (again.usage.prompt_tokens, len(again.choices[0].message.tool_calls)) == (
            whole.usage.prompt_tokens + len(added),
            1,
        )
        (choice,) = client.chat.completions.create(**request, tool_choice="none").choices
        assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
