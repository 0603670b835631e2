"""Walks JSON schemas, and rewrites `oneOf` as `anyOf` where they mean the same.

llguidance enforces `oneOf` only if the alternatives exclude each other, and cannot tell that through a `$ref`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Tags = dict[str, frozenset[str]]  # required properties, each with the few values that it may have
MAX_TAGS = 8  # the most tags, and the most values of one, that are tried in telling objects apart
# The keywords that hold a schema or a list of them, and those that hold schemas by name. All others hold data.
HOLD_SCHEMAS = frozenset(
    ["allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems", "contains"]
) | {"unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"}
HOLD_NAMED_SCHEMAS = frozenset(
    ["properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"]
)


def _values(schema: Any) -> frozenset[str]:
    """Return the strings that a schema's `const` or `enum` allows."""
    match schema:
        case {"const": str(value)}:
            return frozenset([value])
        case {"enum": list(values)} if all(isinstance(value, str) for value in values):
            return frozenset(values)
    return frozenset()


def _tags(schema: Schema, discriminators: set[str]) -> Tags:
    """Return the required properties that have constant values.

    It also makes a discriminator required, which pydantic does not where it has a default.
    """
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return {}
    constants = {name: values for name, child in properties.items() if (values := _values(child))}
    needed = set(map(str, required))
    if added := [name for name in constants if name in discriminators and name not in needed]:
        schema["required"] = required + added
    return {name: values for name, values in constants.items() if name in needed or name in discriminators}


def referent(schema: Any, root: Any) -> Any:
    """Return what a schema's `$ref` points to, or None if it has none or the target is missing."""
    with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
        found = root
        for step in schema["$ref"].split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
        return found
    return None


def _are_exclusive(options: Sequence[Any], tags: dict[int, Tags]) -> bool:
    """Return whether no value can match two options: their types differ, or a tag tells the objects apart."""
    kinds = [option.get("type") if isinstance(option, dict) else None for option in options]
    others = ["number" if kind == "integer" else kind for kind in kinds if kind != "object"]
    if not all(isinstance(kind, str) for kind in others) or len(set(others)) < len(others):
        return False
    objects = [tags[id(option)] for option, kind in zip(options, kinds, strict=True) if kind == "object"]

    def tells_apart(name: str) -> bool:
        values = [own_tags.get(name, frozenset()) for own_tags in objects]
        are_few = all(0 < len(allowed) <= MAX_TAGS for allowed in values)
        return are_few and len(set().union(*values)) == sum(map(len, values)) == sum(map(len, values))

    return len(objects) < 2 or any(map(tells_apart, itertools.islice(objects[0], MAX_TAGS)))


def children(schema: Schema) -> Iterator[tuple[Any, Any]]:
    """Yield each place in a schema that holds another schema, as a container and a key into it."""
    for keyword, value in schema.items():
        if keyword in HOLD_SCHEMAS and isinstance(value, list):
            yield from ((value, index) for index in range(len(value)))
        elif keyword in HOLD_SCHEMAS:
            yield schema, keyword
        elif keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            yield from ((value, name) for name in value)


def subschemas(root: Any) -> list[Schema]:
    """Return a schema and each schema in it, once. A `const`, a `default` and a table of properties are not schemas."""
    found: dict[int, Schema] = {}
    pending = [root]
    while pending:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in found:
            continue
        found[id(part)] = part
        if "$ref" in part:
            pending.append(referent(part, root))  # which may lie under any key, as OpenAPI's `components` do
        pending += reversed([container[key] for container, key in children(part)])
    return list(found.values())


def rewrite(root: Any) -> None:
    """Rewrite a schema's unions in place, in time that is linear in its length."""
    parts = subschemas(root)
    unions = [part for part in parts if isinstance(part.get("oneOf"), list) and "anyOf" not in part]
    named = (union["discriminator"] for union in unions if isinstance(union.get("discriminator"), dict))
    discriminators = {str(discriminator.get("propertyName")) for discriminator in named}
    tags = {id(part): _tags(part, discriminators) for part in parts}
    for union in unions:
        options = [referent(option, root) or option for option in union["oneOf"]]
        if union.pop("discriminator", None) or _are_exclusive(options, tags):
            union["anyOf"] = union.pop("oneOf")
