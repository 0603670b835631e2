"""Finds the keywords of a schema that llguidance cannot enforce, by compiling pieces of it, and leaves them out."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from kvboost_triton.text import unions
from kvboost_triton.text.unions import Schema

TOO_COSTLY = "it takes too much time or memory to compile"
# These fail so often that each is tried alone, where the verdict on one serves for all that are like it.
_OFTEN_FAIL = frozenset(["pattern", "format", "propertyNames", "not", "if", "then", "else", "contains"])
# Of two keywords that do not go together, the one that is later here, or not here, is left out.
_BY_PRIORITY = "type", "properties", "required", "items", "enum", "const"
# These can be tried only in the whole schema.
_NOT_LOCAL = "$ref", "$defs", "definitions"
_JOINING = "anyOf", "allOf", "required", "$ref", "oneOf"
# Without a key of this table, its value would forbid what the schema allows.
_DEPENDENTS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
_TYPES = "object", "array", "string", "number", "integer", "boolean", "null"
_MAX_OUTLINED = 100  # properties, and values of an enum


class Check(Protocol):
    def __call__(self, schema: Schema, is_piece: bool = False) -> str | None:
        """Return why a schema does not compile, or None if it does."""


class SchemaFault(NamedTuple):
    part: Schema
    keyword: str
    cause: str


def leave_out(part: Schema, keyword: str) -> None:
    """Take a constraint out of a schema, so that it allows all that it did before."""
    value = part.pop(keyword, None)
    if keyword == "oneOf" and isinstance(value, list) and value:
        part.setdefault("anyOf", value)
    if keyword in _DEPENDENTS:
        part.pop(_DEPENDENTS[keyword], None)


def leave_out_usual_faults(root: Schema, check: Check) -> None:
    """Leave out the faults that most tools have. This is much quicker than `faults`."""
    for part in unions.subschemas(root):
        for container, key in list(unions.children(part)):
            if not isinstance(container[key], dict | bool):
                container[key] = {}
        for keyword in [keyword for keyword in part if keyword in _OFTEN_FAIL]:
            if check(_shallow({keyword: part[keyword]}), is_piece=True):
                leave_out(part, keyword)


def faults(root: Schema, check: Check) -> Iterator[SchemaFault]:
    """Yield each keyword that keeps a schema from compiling, and then leave it out. Some faults have no one keyword."""
    for part in unions.subschemas(root):
        yield from _local_faults(part, check)
    while True:
        cause = check(root)
        if not cause or cause == TOO_COSTLY:
            return
        fault = _joining_fault(root, check)
        if not fault:
            return
        yield fault
        leave_out(fault.part, fault.keyword)


def _shallow(part: Schema) -> Schema:
    """Return a schema's own keywords, with every schema in them replaced by one that allows anything."""
    copied = {
        "anyOf" if keyword == "oneOf" else keyword: value.copy() if isinstance(value, dict | list) else value
        for keyword, value in part.items()
        if keyword not in _NOT_LOCAL
    }
    for container, key in list(unions.children(copied)):
        if isinstance(container[key], dict):
            container[key] = {}
    return copied


def _local_faults(part: Schema, check: Check) -> Iterator[SchemaFault]:
    if not check(_shallow(part), is_piece=True):
        return
    kept: Schema = {}
    for keyword in dict.fromkeys([*_BY_PRIORITY, *sorted(part, key=lambda name: name in _DEPENDENTS.values())]):
        if keyword not in part:
            continue
        if cause := check(_shallow({**kept, keyword: part[keyword]}), is_piece=True):
            yield SchemaFault(part, keyword, cause)
            leave_out(part, keyword)
        else:
            kept[keyword] = part[keyword]


def _joining_fault(root: Schema, check: Check) -> SchemaFault | None:
    """Find a keyword that fails through the schemas that it joins, by bisecting the list of such keywords."""
    parts = unions.subschemas(root)
    suspects = [(part, keyword) for keyword in _JOINING for part in parts if keyword in part]

    def cause_with(count: int) -> str | None:
        originals = [(part, part.copy()) for part, _ in suspects[count:]]
        for part, keyword in suspects[count:]:
            leave_out(part, keyword)
        cause = check(root)
        for part, original in originals:
            part.clear()
            part.update(original)
        return cause

    if cause_with(0):
        return None
    count = bisect.bisect_left(range(len(suspects)), True, lo=1, key=lambda count: cause_with(count) is not None)
    cause = cause_with(count)
    return SchemaFault(*suspects[count - 1], cause) if cause else None


def parents_in(root: Any) -> dict[int, tuple[Any, Any]]:
    """Return, by the id of each object and list in a document, its parent and its key there."""
    parents: dict[int, tuple[Any, Any]] = {}
    pending = [root]
    while pending:
        parent = pending.pop()
        for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if isinstance(child, dict | list):
                parents[id(child)] = parent, key
                pending.append(child)
    return parents


def pointer(fault: SchemaFault, parents: dict[int, tuple[Any, Any]]) -> str:
    """Return the JSON pointer to a fault's keyword."""
    steps = [fault.keyword]
    part = fault.part
    while id(part) in parents:
        part, key = parents[id(part)]
        steps.append(str(key))
    return "#/" + "/".join(step.replace("~", "~0").replace("/", "~1") for step in reversed(steps))


def outline(root: Schema, required_only: bool = False) -> Schema:
    """Return what is cheap to enforce of any schema: its type, and its own properties' types and short enums."""
    target = unions.referent(root, root)
    top = target if isinstance(target, dict) else root
    outlined = _type_of(root) | _type_of(top)
    properties = top.get("properties")
    required = top.get("required")
    if not isinstance(properties, dict):
        properties = {}
    if not isinstance(required, list):
        required = []
    names = [name for name in required if isinstance(name, str)][:_MAX_OUTLINED]
    is_whole = len(properties) <= _MAX_OUTLINED and not required_only
    if shown := {name: _type_of(child) for name, child in properties.items() if is_whole or name in names}:
        outlined["properties"] = shown
    if names:
        outlined["required"] = names
    if is_whole and top.get("additionalProperties") is False and "patternProperties" not in top:
        outlined["additionalProperties"] = False
    return outlined


def _type_of(part: Any) -> Schema:
    if not isinstance(part, dict):
        return {}
    kept = {"type": part["type"]} if part.get("type") in _TYPES else {}
    values = part.get("enum")
    if isinstance(values, list) and 0 < len(values) <= _MAX_OUTLINED:
        kept["enum"] = values
    return kept
