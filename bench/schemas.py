"""JSON schemas that are expensive to compile or to follow, and realistic tools to compare them with."""

from __future__ import annotations

from typing import Any


def _object(properties: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, **more}


def _reference(number: int) -> dict[str, str]:
    return {"$ref": f"#/$defs/{number}"}


def _chain(links: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a schema that starts at the first link. Each link refers to the next, and the last to an integer."""
    definitions = {str(number): link for number, link in enumerate([*links, {"type": "integer"}])}
    return {**_reference(0), "$defs": definitions}


def heavy_schemas(scale: float) -> dict[str, dict]:
    """Return hostile schemas by label. Their length is proportional to `scale`, and at most 400 KB at 1."""

    def count(at_full_scale: int) -> range:
        return range(max(2, int(at_full_scale * scale)))

    def either(number: int) -> dict[str, Any]:
        return {"anyOf": [_object({f"{name}{number}": {"type": "integer"}}) for name in "ab"]}

    def tagged(number: int) -> dict[str, Any]:
        return _object({"kind": {"const": number}}, required=["kind"])

    def overlapping(number: int) -> dict[str, Any]:
        return _object({"text": {"type": "string", "pattern": f"{number}[a-m].{{9}}"}}, required=["text"])

    return {
        "pattern properties": {
            "type": "object",
            "patternProperties": {f"^p{number}_": {"type": "integer"} for number in count(1000)},
        },
        "product of unions": {"allOf": [either(number) for number in count(40)]},
        "alternatives to tell apart": {"oneOf": [tagged(number) for number in count(3000)]},
        "optional properties": _object({f"p{number}": {"type": "integer"} for number in count(8000)}),
        "chain of references": _chain([{"type": "array", "items": _reference(one + 1)} for one in count(5000)]),
        "doubling references": _chain([{"allOf": [_reference(one + 1)] * 2} for one in count(60)]),
        "long enum": {"enum": [f"value {number}" for number in count(20_000)]},
        "long constant": {"const": "ab" * len(count(100_000))},
        "long pattern": {"type": "string", "pattern": "^" + "a?" * len(count(50_000)) + "$"},
        "nested repeats": {"type": "string", "pattern": "^" + "((.{1,60}a){1,60}b){1,60}" * len(count(20)) + "$"},
        "intersected patterns": {
            "allOf": [{"type": "string", "pattern": f"{number}.{{20}}$"} for number in count(40)],
        },
        "overlapping patterns": {"anyOf": [overlapping(number) for number in count(500)]},
        "unknown formats": _object({f"p{one}": {"type": "string", "format": f"f{one}"} for one in count(5000)}),
    }


def mcp_parameters(number: int) -> dict[str, Any]:
    """Return the parameters of a typical MCP tool, as zod writes them. One of their patterns cannot be enforced."""
    text = {"type": "string", "description": "What to look for, in the words of the service's own search. " * 3}
    properties = {
        f"project_{number}": text,
        "state": {"type": "string", "enum": ["open", "closed", f"stage_{number}"]},
        "owner": {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"},
        "labels": {"type": "array", "items": text, "uniqueItems": True},
        "page": {"type": "integer", "minimum": 1, "maximum": 100 + number},
        "since": {"type": "string", "format": "date-time"},
        "filter": _object({"field": text, "value": {"anyOf": [text, {"type": "null"}]}}, required=["field"]),
    }
    return _object(properties, required=[f"project_{number}", "state"], additionalProperties=False) | {
        "$schema": "http://json-schema.org/draft-07/schema#"
    }
