"""Each family's thinking and calls, however the text is cut into tokens."""

import itertools
import json
import re
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton import Piece, tool_parsers
from kvboost_triton.text import reasoning
from kvboost_triton.text.reasoning import Thought
from kvboost_triton.tool_parsers.answers import ChannelReader, Reader
from tests.support.examples import examples

TOOLS = {
    "weather": {
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": ["string", "null"]}}
    }
}
ARGUMENTS = {"city": "Oslo\nS", "days": 3, "zip": "0150"}
JSON = json.dumps(ARGUMENTS)
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
GLM = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in ARGUMENTS.items())
GEMMA = '<|tool_call>call:weather{city:<|"|>Oslo\nS<|"|>,days:3,zip:<|"|>0150<|"|>}<tool_call|>'
ATEM = "".join(f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in ARGUMENTS.items())
PYTHON = ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items())
NEXT = "<|end|><|start|>assistant<|channel|>"
SPECIAL = re.compile(r"(<\|[^<>\s]*>|<[a-z_]*\|>|\[/?[A-Z_]+\])")
# Each with signs from its template, its call, and what stands around its thinking.
FAMILIES = {
    "Qwen3": ("<think><tool_call>", HERMES, "<think>\n{}\n</think>\n\n"),
    "Qwen3.5": (
        "<think><tool_call><function=",
        f"<tool_call>\n<function=weather>\n{XML}</function>\n</tool_call>",
        "{}\n</think>\n\n",
    ),
    "GLM": ("<think><tool_call><arg_key>", f"<tool_call>weather\n{GLM}</tool_call>", "\n<think>{}</think>\n"),
    "Gemma 4": ("<|channel><|tool_call>", GEMMA, "<|channel>thought\n{}<channel|>"),
    "Mistral": ("[THINK][TOOL_CALLS]", f"[TOOL_CALLS]weather[ARGS]{JSON}", "[THINK]{}[/THINK]"),
    "older Mistral": (
        "[THINK][TOOL_CALLS]",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {JSON}}}]',
        "[THINK]{}[/THINK]",
    ),
    "LFM2": (
        "<think><|tool_call_start|>",
        f"<|tool_call_start|>[weather({PYTHON})]<|tool_call_end|>",
        "<think>{}</think>",
    ),
    "OLMo 3": ("<think><function_calls>", f"<function_calls>weather({PYTHON})</function_calls>", "{}</think>"),
    "Muse": (
        "<|message|>",
        f"<|eom|><|start|>assistant to=weather<|message|><atem:function_calls>{ATEM}</atem:function_calls>",
        " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>",
    ),
    "gpt-oss": (
        "<|channel|>",
        f"{NEXT}commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        f"<|channel|>analysis<|message|>{{}}{NEXT}commentary<|message|>",
    ),
}


def read(signs, text, is_open, data, separates=True):
    """Special tokens come whole and with no text, and all else in any pieces."""
    spelling = types.SimpleNamespace(special=dict(enumerate(SPECIAL.findall(text))))
    pieces = []
    for number, part in enumerate(SPECIAL.split(text)):
        cuts = [0, *sorted(data.draw(st.sets(st.integers(0, len(part)), max_size=12))), len(part)]
        plain = [Piece(-1, part[start:stop], None, True) for start, stop in itertools.pairwise(cuts)]
        pieces += [Piece(number // 2, "", None, True)] if number % 2 else plain
    marks = reasoning.marks_of(types.SimpleNamespace(chat_template=signs))
    parser = (tool_parsers.style_of(signs) or tool_parsers.Parser)(TOOLS)
    if marks is reasoning.HARMONY:
        reader = ChannelReader(spelling, parser, TOOLS, True, None)
    else:
        reader = Reader(spelling, parser, marks, is_open, separates, None)
    parts = [part for piece in [*pieces, None] for part in reader.read(piece)]
    return (
        "".join(part.text for part in parts if isinstance(part, Thought)),
        "".join(part for part in parts if isinstance(part, str)),
        [json.loads(part["function"]["arguments"]) for part in parts if isinstance(part, dict)],
    )


@pytest.mark.parametrize("family", FAMILIES)
@examples(25)
@given(st.data())
def test_thinking_then_text_then_two_calls(family, data):
    (signs, call, block) = FAMILIES[family]
    thought = f"I might write\n{HERMES}\nbut no."
    text = block.format(thought) + "Let me see." + call * 2
    assert read(signs, text, block.startswith("{"), data) == (thought, "Let me see.", [ARGUMENTS] * 2)


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3.5"])
@examples(25)
@given(st.data())
def test_unless_it_is_set_apart_thinking_is_text_with_no_calls_in_it(family, data):
    signs, call, block = FAMILIES[family]
    text = block.format(call) + "No."
    assert read(signs, text + call, block.startswith("{"), data, separates=False) == ("", text, [ARGUMENTS])


@pytest.mark.parametrize("family", ["Qwen3.5", "GLM"])
@examples(10)
@given(st.data())
def test_what_is_no_call_stays_text(family, data):
    signs, call, _ = FAMILIES[family]
    for text in "<thin ice", call.replace("weather", "?"), call[:-30]:
        assert read(signs, text, False, data) == ("", text, [])


@pytest.mark.parametrize("family", ["Gemma 4", "Mistral"])
@examples(25)
@given(st.data())
def test_a_special_token_opens_thinking_anywhere(family, data):
    signs, call, block = FAMILIES[family]
    text = block.format("Hm.") + "Wait." + block.format(HERMES) + "Now." + call
    assert read(signs, text, False, data) == ("Hm." + HERMES, "Wait.Now.", [ARGUMENTS])
    assert read(signs, call + block.partition("{}")[0] + "Cut", False, data) == ("Cut", "", [ARGUMENTS])


@examples(25)
@given(st.data())
def test_an_xml_call_needs_no_opening_tag(data):
    signs, call, _ = FAMILIES["Qwen3.5"]
    text = "See <function=f>.\n" + call.removeprefix("<tool_call>\n") + call
    assert read(signs, text, False, data) == ("", "See <function=f>.", [ARGUMENTS] * 2)


@examples(10)
@given(st.data())
def test_a_tag_left_out_never_makes_one_call_of_two(data):
    signs, call, _ = FAMILIES["Qwen3.5"]
    bare = call.removeprefix("<tool_call>\n").removesuffix("</tool_call>")
    for text in f"<tool_call>\n{bare * 2}</tool_call>", bare * 2, f"<tool_call>\n{bare}{call}":
        assert read(signs, text, False, data) == ("", "", [ARGUMENTS] * 2)
    for family, tag in ("Qwen3.5", "</function>"), ("GLM", "</tool_call>"):
        signs, call, _ = FAMILIES[family]
        assert read(signs, call.replace(tag, "", 1) + call, False, data) == ("", "", [ARGUMENTS] * 2)
    for family, tag in ("Qwen3.5", "</parameter>"), ("GLM", "</arg_value>"):
        signs, call, _ = FAMILIES[family]
        for broken in call.replace(tag, "", 1), "".join(call.rsplit(tag, 1)), call.replace(tag, ""):
            broken = broken.replace("\n\n", "\n")
            assert read(signs, broken + call, False, data) == ("", "", [ARGUMENTS] * 2)


@examples(10)
@given(st.data())
def test_a_call_that_is_quoted_in_an_argument_is_not_made(data):
    signs, call, _ = FAMILIES["Qwen3.5"]
    for city in (
        f"Write:\n{call}\nthere",
        "<xsl>\n</function>\nok",
        "a `<parameter=` and a </parameter> tag",
        "a\n<parameter=b>",
    ):
        assert read(signs, call.replace("Oslo\nS", city), False, data) == ("", "", [ARGUMENTS | {"city": city}])
    for signs, call, _ in FAMILIES["Qwen3.5"], FAMILIES["GLM"]:
        cut = f"{call.partition('Oslo')[0]}Write:\n{call}"
        assert read(signs, cut, False, data) == ("", cut, [])


def test_an_argument_closes_no_thinking():
    text = f"I will strip <think> now.{HERMES}{HERMES.replace('Oslo', '</think>')}"
    assert sum(isinstance(part, dict) for part in tool_parsers.Hermes(TOOLS).feed(text, True)) == 2


def test_a_tag_that_names_no_tool_holds_no_text_back():
    text = "Write <function=NAME> and so on"
    assert "".join(tool_parsers.Xml(TOOLS).feed(text, False)) == text


def arguments_of(parser, text):
    (call,) = [part for part in parser.feed(text, True) if part]
    return json.loads(call["function"]["arguments"])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"oneOf": [{"const": "12"}]}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, '["b"]', ["b"]),
        ({"type": "string"}, '["b"]', '["b"]'),
    ],
)
def test_a_bare_value_has_its_schemas_type(schema, text, value):
    parser = tool_parsers.Xml({"f": {"properties": {"a": schema}, "$defs": {"code": {"enum": ["12"]}}}})
    assert arguments_of(parser, f"<tool_call><function=f><parameter=a>{text}</parameter></function>") == {"a": value}


def test_gemmas_keys_need_not_be_words():
    text = '<|tool_call>call:f{-i:true,my-key:{a:[1,2],b:<|"|>x,y:z<|"|>}}<tool_call|>'
    assert arguments_of(tool_parsers.Gemma({"f": {}}), text) == {"-i": True, "my-key": {"a": [1, 2], "b": "x,y:z"}}


def test_a_python_call_holds_only_named_literals():
    text = '<function_calls>f(a=true, b={"c": [null, -1.5, False]})</function_calls>'
    assert arguments_of(tool_parsers.Olmo({"f": {}}), text) == {"a": True, "b": {"c": [None, -1.5, False]}}
    assert len([*filter(None, tool_parsers.Olmo({"f": {}}).feed("<function_calls>f()\nf(a=1)", True))]) == 2
    text = "<function_calls>\n  my-tool(from=\"a(b=1)\", -i='c\nd')\n  </function_calls>"
    assert arguments_of(tool_parsers.Olmo({"my-tool": {}}), text) == {"from": "a(b=1)", "-i": "c\nd"}
    for body in (
        "f(1)",
        "f(a=f())",
        "f(**{})",
        "f(a={1})",
        "f(a={**{}})",
        "x = f()",
        "f(" * 500,
    ):
        assert "".join(tool_parsers.Olmo({"f": {}}).feed(f"<function_calls>{body}", True)) == f"<function_calls>{body}"
