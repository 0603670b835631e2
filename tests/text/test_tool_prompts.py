"""Tool results and tool schemas, under templates that would misplace or hide them."""

import copy
import enum
import json
import typing

import pytest

from kvboost_triton.options import RequestOptions
from kvboost_triton.text.chat_template import Template
from kvboost_triton.text.tool_results import FAILED, MISSING, in_call_order
from kvboost_triton.text.tool_schemas import MAX_GROWTH
from tests.support import tiny

pydantic = pytest.importorskip("pydantic")
ASK = {"role": "user", "content": "?"}
BY_PLACE = (
    "{% for one in messages %}{{ one.content }}"
    "{% for call in one.tool_calls or [] %}{{ call.function.name }}{% endfor %}|{% endfor %}"
)
# A template that shows no message is refused. This leaves out only ASK, so that a prompt is just the tools.
UNLESS_ASK = "{{ messages[-1].content if messages[-1].content != '?' }}"
# It reads neither references nor unions, and like gpt-oss's it fails on an enum whose default is no string.
PLAIN_FIELDS = (
    "{% macro show(part) %}{{ part.type }}{{ part.enum }}{{ '?' if part.nullable }}{{ part.description }}"
    "{{ '=' + part.default if part.enum and part.default is defined }}"
    "{% for name, field in (part.properties or {}).items() %}({{ name }}:{{ show(field) }}){% endfor %}{% endmacro %}"
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }} "
    "{{ show(tool.function.parameters) }}{% endfor %}"
) + UNLESS_ASK
AS_JSON = "The JSON schema of its arguments"


def prompt_of(template, messages=(ASK,), **options):
    tokenizer = copy.deepcopy(tiny.TOKENIZER)
    tokenizer.chat_template = template
    return Template(tokenizer).chat(list(messages), RequestOptions.parse(options)).render()


def calls(names):
    made = [{"id": name, "function": {"name": name, "arguments": {}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": made}


def result(call_id, text=None, **more):
    return {"role": "tool", "tool_call_id": call_id, "content": call_id.upper() if text is None else text, **more}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calls("abc"), *map(result, "cab")], "abc|A|B|C|"),
        ([calls("ab"), *map(result, "ba"), calls("ba"), *map(result, "ab")], "ab|A|B|ba|B|A|"),
        ([calls("a"), calls("b"), *map(result, "ba")], "a|b|A|B|"),
        ([calls("ab"), result("b"), ASK, result("a")], "ab|A|B|?|"),
        ([calls("abc"), result("b")], f"abc|{MISSING}|B|"),
        ([calls("ab"), result("a", "1"), result("b"), result("a", "2")], "ab|1\n2|B|"),
        ([calls("abc"), *map(result, "bxy")], "abc|X|B|Y|"),
        ([calls("aa"), result("a", "1"), result("a", "2")], "aa|1|2|"),
        ([calls("ab"), result("a", "", is_error=True), result("b", is_error=False)], f"ab|{FAILED}|B|"),
    ],
    ids=["any order", "ids used again", "turns", "a user between", "gap", "twice", "unknown ids", "one id", "failed"],
)
def test_each_result_stands_in_its_calls_place(messages, expected):
    assert prompt_of(BY_PLACE, messages) == expected


def tool_of(schema):
    return {"type": "function", "function": {"name": "ship", "description": "Ships.", "parameters": schema}}


class Address(pydantic.BaseModel):
    postcode: str


class Floor(enum.IntEnum):
    TOP = 77


class Parcel(pydantic.BaseModel):
    to: Address
    back: Address | None = None
    speed: typing.Literal["overnight", "economy"] | None = None
    floor: Floor = Floor.TOP
    inside: "Parcel | None" = None


class Route(pydantic.BaseModel):
    stops: list[Address]


def test_references_and_unions_are_written_out():
    tools = [tool_of(Parcel.model_json_schema())]
    before = copy.deepcopy(tools)
    prompt = prompt_of(PLAIN_FIELDS, tools=tools)
    assert "(to:object(postcode:string))(back:object?(postcode:string))" in prompt
    assert "(speed:string['overnight', 'economy']?Default: null.)(floor:integer[77]Default: 77.)" in prompt
    assert "(inside:object?Another Parcel" in prompt
    assert AS_JSON not in prompt
    assert tools == before


@pytest.mark.parametrize(
    ("field", "shown"),
    [
        ({"oneOf": [{"const": "air"}, {"const": "sea"}]}, "string['air', 'sea']"),
        ({"allOf": [{"type": "string", "enum": ["air"]}]}, "string['air']"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, 'One of: [{"type": "string"}, {"type": "integer"}]'),
    ],
)
def test_each_kind_of_union(field, shown):
    assert prompt_of(PLAIN_FIELDS, tools=[tool_of({"properties": {"by": field}})]).endswith(f"(by:{shown})")


def test_a_template_that_shows_them_gets_the_schema_unchanged():
    tools = [tool_of(Parcel.model_json_schema())]
    assert json.loads(prompt_of("{{ tools | tojson }}" + UNLESS_ASK, tools=tools)) == tools


def chain(length, names):
    definitions = {
        f"d{level}": {"properties": {name: {"$ref": f"#/$defs/d{level + 1}"} for name in names}}
        for level in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"properties": {"postcode": {}}}}}


def nested_unions(depth):
    field = {"properties": {"postcode": {}}}
    for _ in range(depth):
        field = {"anyOf": [field, {"type": "integer"}]}
    return {"properties": {"to": field}}


@pytest.mark.parametrize(
    "schema",
    [
        Route.model_json_schema(),
        chain(40, "ab"),
        chain(2000, "a"),
        nested_unions(40),
    ],
    ids=["hidden items", "exploding", "deep", "nested unions"],
)
def test_what_cannot_be_written_out_is_shown_as_json(schema):
    prompt = prompt_of(PLAIN_FIELDS, tools=[tool_of(schema)])
    assert f"Ships.\n{AS_JSON}: {json.dumps(schema)}" in prompt
    assert len(prompt) < MAX_GROWTH * len(json.dumps(schema))


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("AB b CD a d", "AB a b CD - d"),
        ("AB b C a c", "AB a b C c"),
        ("A ? C c a", "A a ? C c"),
        ("A a A a", "A a A a"),
    ],
)
def test_a_result_that_comes_after_a_later_turn_goes_to_its_own_call(history, expected):
    def message(word):
        if word.isupper():
            return {"role": "assistant", "content": word, "tool_calls": [{"id": one} for one in word.lower()]}
        return ASK if word == "?" else {"role": "tool", "tool_call_id": word, "content": word}

    ordered = in_call_order(list(map(message, history.split())))
    assert " ".join(one["content"] for one in ordered).replace(MISSING, "-") == expected
