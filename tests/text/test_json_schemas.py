"""The forms in which a JSON schema may come, and the data inside one."""

import json

import pytest

from kvboost_triton.text import schema_forms, unions
from tests.support import tiny

pytest.importorskip("llguidance")

PROMPT = tiny.tokens(8)
SCHEMA = {"$defs": {"town": {"const": "Oslo"}}, "$ref": "#/$defs/town"}
NAMED = {"name": "town", "schema": SCHEMA}
UNION = {"oneOf": [{"type": "string"}, {"type": "null"}], "discriminator": {"propertyName": "kind"}}
TAGGED = {"type": "object", "properties": {"kind": {"const": "cat"}}}


def answer(engine, schema):
    return json.loads(engine.generate(PROMPT, 200, json_schema=schema).output_text)


def compiled(schema):
    """The schema without its wrapper, and with its unions rewritten."""
    found = json.loads(json.dumps(schema_forms.unwrapped(schema)))
    unions.rewrite(found)
    return found


@pytest.mark.parametrize(
    "wrapper",
    [
        NAMED,
        NAMED | {"strict": True, "description": "A town."},
        json.dumps(NAMED),
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_schema", "json_schema": SCHEMA},
        {"type": "json_schema", **NAMED},
    ],
)
def test_a_response_format_constrains_as_its_schema_does(wrapper, engine):
    assert answer(engine, wrapper) == "Oslo"


def test_a_response_format_may_hold_a_pydantic_model_or_ask_for_any_object():
    model = pytest.importorskip("pydantic").create_model("Town", name=(str, ...))
    assert compiled({"name": "town", "schema": model}) == model.model_json_schema()
    assert compiled({"type": "json_object"}) == {"type": "object"}


@pytest.mark.parametrize("wrapper", [{"type": "json_schema"}, {"type": "json_schema", "json_schema": {"name": "town"}}])
def test_a_response_format_without_a_schema_is_refused(wrapper, engine):
    with pytest.raises(ValueError, match="no schema"):
        answer(engine, wrapper)


@pytest.mark.parametrize("schema", [{"type": "integer", **NAMED}, {"properties": {"name": {}, "schema": SCHEMA}}, {}])
def test_a_schema_is_not_taken_for_a_response_format(schema):
    assert compiled(schema) == schema


@pytest.mark.parametrize("schema", [{"const": UNION}, {"enum": [UNION]}])
def test_a_constant_that_looks_like_a_union_is_generated_as_it_is(schema, engine):
    assert answer(engine, schema) == UNION


@pytest.mark.parametrize("keyword", ["const", "enum", "default", "examples", "x-note"])
def test_data_is_left_alone_beside_a_union_that_is_rewritten(keyword):
    schema = {"properties": {"pet": UNION, "data": {keyword: [UNION, TAGGED]}}}
    assert compiled(schema)["properties"] == {"pet": {"anyOf": UNION["oneOf"]}, "data": {keyword: [UNION, TAGGED]}}


@pytest.mark.parametrize("name", ["oneOf", "const", "default", "properties", "$ref"])
def test_a_property_may_be_named_like_a_keyword(name):
    schema = {"properties": {name: UNION, "discriminator": {"type": "null"}}}
    assert compiled(schema)["properties"] == {name: {"anyOf": UNION["oneOf"]}, "discriminator": {"type": "null"}}


def test_a_union_is_found_wherever_a_reference_leads():
    schema = {"items": {"$ref": "#/components/pet"}, "components": {"pet": UNION}}
    assert compiled(schema)["components"] == {"pet": {"anyOf": UNION["oneOf"]}}
