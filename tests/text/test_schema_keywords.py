"""Keywords that llguidance lacks: those that are rewritten, those that are left out, and how a refusal names them."""

import copy
import datetime
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.examples import examples
from tests.support.grammars import allowed, constraint, lenient

pytest.importorskip("llguidance")
pydantic = pytest.importorskip("pydantic")

ID = "12345678-1234-4234-8234-123456789abc"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
INTEGERS = {"type": "object", "additionalProperties": {"type": "integer"}}
Colour = enum.Enum("Colour", {"red": "red", "blue": "blue"})
Level = enum.IntEnum("Level", ["low", "high"])


def beside_a_number(schema):
    return {"type": "object", "properties": {"a/b": schema, "n": {"type": "integer", "maximum": 5}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (set[int], [1, 2], ["a"]),
        (frozenset[str], ["a"], [1]),
        (set[Colour], ["blue", "red"], ["red", "red"]),
        (set[bool], [], [True, True]),
        (pydantic.conset(Literal[1, 2, 3, 4], min_length=2), [4, 1, 3], [4]),
        (set[Literal[1, 2, 3, 4, 5]], [5, 1], [6]),
        (dict[Level, int], {"2": 1}, {"3": 1}),
        (ipaddress.IPv4Network, "10.0.0.0/8", 1),
        (pydantic.IPvAnyInterface, "::1/64", 1),
        (re.Pattern, "(a|b)+", 1),
        (pydantic.AwareDatetime, "2024-01-31T03:04:05Z", "2024-01-31T03:04:05"),
        (datetime.datetime, "2024-02-29T03:04:05.5+01:00", "2024-02-30T03:04:05Z"),
        (datetime.time, "10:30:00Z", "10:30:00+24:00"),
        (datetime.timedelta, "PT1.5S", "PT1.S"),
        (datetime.timedelta, "P1Y2DT1H30S", "P1DT"),
        (pathlib.Path, "/a/b", 1),
        (bytes, "ab", 1),
        (pydantic.SecretStr, "ab", 1),
        (pydantic.Base64Bytes, "YWI=", "a"),
        (pydantic.UUID4, ID, ID.replace("-4", "-1")),
        (pydantic.IPvAnyAddress, "::1", "here"),
        (dict[Literal["x", "y"], int], {"y": 1}, {"z": 1}),
        (dict[Colour, int], {"red": 1}, {"red": "a"}),
        (dict[uuid.UUID, int], {ID: 1}, {"z": 1}),
        (dict[pydantic.constr(max_length=2), int], {"ab": 1}, {"abc": 1}),
    ],
)
def test_pydantics_types_are_enforced(kind, good, bad):
    model = pydantic.create_model("Answer", value=(kind, ...))
    assert allowed(model, json.dumps({"value": good}), json.dumps({"value": bad})) == [True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INTEGERS | {"propertyNames": {"type": "string"}}, {"a": 1}, {"a": "b"}),
        (INTEGERS | {"propertyNames": {"type": "string", "enum": ["a"]}, "required": ["a"]}, {"a": 1}, {}),
        (INTEGERS | {"propertyNames": {"type": "string", "pattern": "^x"}}, {"xa": 1}, {"a": 1}),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.org", "a..b@c.org"),
        ({"type": "string", "format": "starts_with", "pattern": "^ab.*"}, "abc", "b"),
        ({"type": "string", "format": "duration", "pattern": "^PT"}, "PT1.5S", "PT1.S"),
        ({"type": "string", "format": "duration", "pattern": "^PT"}, "PT1.5S", "P1D"),
        ({"type": "string", "format": "colour"}, "a", 1),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
    ],
)
def test_zods_types_are_enforced(schema, good, bad):
    before = copy.deepcopy(schema)
    assert allowed(schema, json.dumps(good), json.dumps(bad)) == [True, False]
    assert schema == before


def test_a_decimal_is_a_number_where_its_pattern_looks_ahead():
    spelt = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    assert allowed({"anyOf": [{"type": "number"}, spelt]}, "1.5", '"."') == [True, False]


UNENFORCEABLE = [
    ("pattern", {"type": "string", "pattern": "^(?!-)a", "maxLength": 2}, "b", "bbb"),
    ("format", {"type": "string", "format": "iri"}, "b", 1),
    ("not", {"type": "array", "items": {"type": "null"}, "not": {"const": []}}, [None], [1]),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, {}, 1),
    ("minProperties", {"type": "object", "properties": {"a": {}, "b": {}}, "minProperties": 1}, {"a": 1}, 1),
    ("maximum", {"type": "number", "maximum": 1.7e308}, 1, "a"),
    ("type", {"type": "text", "enum": ["a"]}, "a", "b"),
    ("required", {"type": "object", "required": True}, {}, 1),
    ("$ref", {"$ref": "#/nowhere", "type": "string"}, "a", 1),
    ("oneOf", {"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, "a"),
    (
        "patternProperties",
        {"type": "object", "additionalProperties": False, "patternProperties": {"a": {}, "b": {}}},
        {"a": 1},
        1,
    ),
]


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), UNENFORCEABLE)
def test_a_schema_that_is_not_strict_loses_only_what_cannot_be_enforced(keyword, schema, good, bad):
    texts = [json.dumps({"a/b": value, "n": number}) for value, number in [(good, 5), (bad, 5), (good, 6)]]
    assert allowed(lenient(beside_a_number(schema)), *texts) == [True, False, False]


@pytest.mark.parametrize(("keyword", "schema"), [case[:2] for case in UNENFORCEABLE])
def test_a_refusal_names_the_keyword_and_its_place(keyword, schema):
    unused = {"$defs": {"unused": {"type": "string", "format": "iri-reference"}}}
    with pytest.raises(ValueError, match=re.escape(f"'{keyword}' at #/properties/a~1b/{keyword}:")):
        constraint(unused | beside_a_number(schema))


def test_a_schema_over_the_size_limit_keeps_its_small_parts():
    schema = beside_a_number({"type": "string", "enum": ["x" * 300_000]})
    assert allowed(lenient(schema), '{"a/b": "y", "n": 5}', '{"a/b": 1, "n": 5}', '{"n": 6}') == [True, False, False]


def test_descriptions_do_not_count_towards_the_size_limit():
    assert allowed({"type": "null", "description": "x" * 300_000}, "null", "1") == [True, False]


KEYWORDS = st.sampled_from(
    [
        "type",
        "properties",
        "required",
        "items",
        "prefixItems",
        "enum",
        "const",
        "anyOf",
        "oneOf",
        "allOf",
        "$ref",
        "$id",
        "$defs",
        "pattern",
        "format",
        "propertyNames",
        "additionalProperties",
        "minLength",
        "discriminator",
        "a",
    ]
)
WORDS = st.sampled_from(["object", "string", "#", "#/properties", "#/anyOf/0", "#/$defs/a", "a", "(", "\ud800", "path"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=12,
)


@examples(150)
@given(st.dictionaries(KEYWORDS, ANYTHING, max_size=5))
def test_no_schema_that_is_not_strict_is_refused(schema):
    assert constraint(lenient(schema)).mask().any()
