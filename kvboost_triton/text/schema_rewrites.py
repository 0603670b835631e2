"""Rewrites what pydantic and zod put in a schema into keywords that llguidance has.

A value that matches the rewritten schema is one that those libraries accept, but for what is taken as an annotation:
`uniqueItems` over more than a few values, the format `regex`, and the formats that JSON Schema does not define.
"""

from __future__ import annotations

import copy
import itertools
import json
from typing import Any

from kvboost_triton.text import unions
from kvboost_triton.text.unions import Schema

_ANNOTATIONS = "title", "description", "$comment", "default", "examples"
_ENFORCED_FORMATS = "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
_REFUSED_FORMATS = (  # JSON Schema defines these, and llguidance lacks them
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer"),
)
_MAX_COPIED_CHARS = 64 << 10  # when a dict's value is written out for each of its keys, or a schema's sets as lists
_MAX_SET_VALUES = 4  # which make 65 lists
_HEX = "[0-9a-f]"
_FORMATS: dict[str, Schema] = {
    **{
        f"uuid{version}": {"pattern": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"}
        for version in range(1, 9)
    },
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    "base64url": {"pattern": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "multi-host-uri": {"format": "uri"},
    "name-email": {"format": "email"},
}
_SECONDS = r"[0-9]+(\.[0-9]+)?S"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HOURS = f"T([0-9]+H([0-9]+M)?({_SECONDS})?|[0-9]+M({_SECONDS})?|{_SECONDS})"
# llguidance keeps to RFC 3339, where a duration has no fraction and skips no unit. pydantic writes both.
_DURATION = f"^P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)$"
_ZOD_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _ZOD_DOMAIN
_EMAIL = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]" + _ZOD_DOMAIN
_ZOD_DURATION_START = r"^P(?:(\d+W)|(?!.*W)"
_DECIMAL_START = r"^(?!^[-+.]*$)"  # of pydantic's pattern for a Decimal in a string, which it offers beside a number
_UUID = f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$"


def rewrite(root: Schema) -> None:
    """Rewrite a schema in place, and drop its annotations, which make up most of a typical tool's length."""
    unions.rewrite(root)
    parts = unions.subschemas(root)
    for part in parts:
        for keyword in _ANNOTATIONS:
            part.pop(keyword, None)
        _rewrite_string(part)
    _rewrite_sets(parts, root)
    for part in reversed(parts):  # inner ones first, so that their growth is seen
        if isinstance(options := part.get("anyOf"), list):
            part["anyOf"] = [option for option in options if not _is_needless(option)] or options
        if "propertyNames" in part:
            _rewrite_property_names(part, root)


def _is_needless(option: Any) -> bool:
    """Return whether an alternative is zod's `undefined`, or a Decimal's spelling as a string."""
    if not isinstance(option, dict):
        return False
    return option == {"not": {}} or str(option.get("pattern")).startswith(_DECIMAL_START)


def _rewrite_string(part: Schema) -> None:
    name = part.get("format")
    pattern = part.get("pattern")
    if pattern == _ZOD_EMAIL:
        part["pattern"] = _EMAIL
    if not isinstance(name, str):
        return
    if name == "duration" and str(pattern).startswith(_ZOD_DURATION_START):
        del part["pattern"]
    if name == "duration":
        del part["format"]
        _add_pattern(part, _DURATION)
    elif pattern is not None and name not in _ENFORCED_FORMATS:  # zod's pattern defines its format
        del part["format"]
    elif name in _FORMATS and "anyOf" not in part:
        del part["format"]
        part.update(copy.deepcopy(_FORMATS[name]))
    elif name not in _ENFORCED_FORMATS and name not in _REFUSED_FORMATS:
        del part["format"]


def _add_pattern(part: Schema, pattern: str) -> None:
    if "pattern" not in part:
        part["pattern"] = pattern
    elif isinstance(part.setdefault("allOf", []), list):
        part["allOf"].append({"pattern": pattern})


def _rewrite_sets(parts: list[Schema], root: Schema) -> None:
    """Drop each `uniqueItems`. Where an array's items have only a few values, list the arrays without repeats."""
    room = _MAX_COPIED_CHARS
    for part in parts:
        is_set = part.pop("uniqueItems", False) is True and part.get("type") == "array"
        if not is_set or room <= 0 or "enum" in part or "prefixItems" in part:
            continue
        items = part.get("items")
        if values := _few_values(unions.referent(items, root) or items):
            lists = [list(order) for count in range(len(values) + 1) for order in itertools.permutations(values, count)]
            room -= len(lists) * len(json.dumps(values))
            if room > 0:
                part["enum"] = lists


def _few_values(schema: Any) -> list[Any]:
    """Return the values that a schema allows if they are few and plain, and otherwise none."""
    match schema:
        case {"const": value}:
            values = [value]
        case {"enum": list(listed)} if len(listed) <= _MAX_SET_VALUES:
            values = listed
        case {"type": "boolean"}:
            values = [False, True]
        case _:
            return []
    if not all(value is None or isinstance(value, str | int) for value in values):
        return []
    return list({repr(value): value for value in values}.values())  # to Python, 1 and True are the same key


def _rewrite_property_names(part: Schema, root: Schema) -> None:
    """Say with `properties` or `patternProperties` which keys a dict may have, where that is possible."""
    names = part["propertyNames"]
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = unions.referent(names, root)
    if names is True:
        names = {}
    match names:
        case {"type": "integer" | "number", "enum": list(numbers)}:  # pydantic's, for the keys of an enum of numbers
            names = {"enum": [json.dumps(number) for number in numbers]}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = {keyword: value for keyword, value in names.items() if keyword != "type"}
    if rules:
        keys = _keys(rules, part.get("additionalProperties", True))
        if keys is None or "properties" in part or "patternProperties" in part:
            return
        part.update(keys, additionalProperties=False)
    del part["propertyNames"]


def _keys(rules: Schema, value: Any) -> Schema | None:
    """Return the keyword that gives this value to the keys that obey these rules, or None if there is none."""
    match rules:
        case {"const": str(name), **others} if not others:
            return {"properties": {name: value}}
        case {"enum": list(names), **others} if not others and all(isinstance(name, str) for name in names):
            is_small = len(names) * len(json.dumps(value)) <= _MAX_COPIED_CHARS
            return {"properties": dict.fromkeys(names, value)} if is_small else None
        case {"pattern": str(pattern)} if rules.keys() <= {"pattern", "format"}:
            return {"patternProperties": {pattern: value}}
        case {"format": "uuid", **others} if not others:
            return {"patternProperties": {_UUID: value}}
    if rules.keys() <= {"minLength", "maxLength"}:
        return {"patternProperties": {f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$": value}}
    return None
