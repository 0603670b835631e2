"""Extracts a JSON schema from any of the forms in which a caller may give one."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from kvboost_triton.user_input.user_text import BYTE_ORDER_MARK

_SCHEMA_KEYWORDS = frozenset(["$ref", "allOf", "anyOf", "const", "enum", "items", "oneOf", "properties"])


def unwrapped(given: Any) -> Any:
    """Return the schema that a text, a pydantic model or one of OpenAI's response formats stands for.

    JSON Schema ignores keywords that it does not know, so a wrapper that was taken for a schema would allow anything.
    """
    if hasattr(given, "model_json_schema"):
        return given.model_json_schema()
    match json.loads(given.removeprefix(BYTE_ORDER_MARK)) if isinstance(given, str) else given:
        case {"type": "json_object", **others}:
            return unwrapped(others.get("schema", {"type": "object"}))
        case {"json_schema": inner} | {"schema": inner} as outer if _is_wrapper(outer):
            return unwrapped(inner)
        case {"type": "json_schema"}:
            raise ValueError("this response format holds no schema")
        case {"name": str()} as outer if outer.keys() <= {"name", "description", "strict"}:
            raise ValueError("this response format has a name and no schema")
        case schema:
            return schema


def _is_wrapper(outer: Mapping[str, Any]) -> bool:
    return outer.get("type", "json_schema") == "json_schema" and _SCHEMA_KEYWORDS.isdisjoint(outer)
