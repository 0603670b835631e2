"""Rewrites a tool's schema for chat templates that read no `$ref` or no unions, as Gemma 4's and gpt-oss's do not.

Only the prompt has the rewritten schema. Grammars and parsers keep the original.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from kvboost_triton.text.unions import referent, subschemas

MAX_GROWTH = 4  # the definitions that are copied into a schema, in multiples of its own length
_UNIONS = "anyOf", "oneOf", "allOf"
_PROBE_WORD = "probed_value"
Schema = dict[str, Any]
Render = Callable[[Mapping[str, Any]], str | None]  # makes a prompt that offers one function; None if it is refused


class _CannotInline(Exception):
    """A reference leads nowhere, or the schema would grow too much."""


def hidden_keywords(render: Render) -> frozenset[str]:
    """Find the keywords whose contents a template leaves out. There are none if it shows no tools at all."""

    def shows(argument: Schema, **definitions: Schema) -> bool:
        parameters = {"type": "object", "properties": {"a": argument}, "required": ["a"], "$defs": definitions}
        return _PROBE_WORD in (render({"name": "f", "description": "A tool.", "parameters": parameters}) or "")

    plain = {"name": _PROBE_WORD, "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
    if _PROBE_WORD not in (render(plain) or ""):
        return frozenset()
    choice = {"type": "string", "enum": [_PROBE_WORD], "description": "A choice."}
    hidden = {keyword for keyword in _UNIONS if not shows({keyword: [choice]})}
    if not shows({"$ref": "#/$defs/Choice"}, Choice=choice):
        hidden.add("$ref")
    return frozenset(hidden)


def inlined_for_template(function: Mapping[str, Any], hidden: frozenset[str], render: Render) -> Mapping[str, Any]:
    """Return a function in a form of which the template shows every field and every listed value.

    References and unions are written out in place. If that is not enough, the schema's JSON joins the description.
    """
    schema = function.get("parameters")
    if not isinstance(schema, dict) or all(hidden.isdisjoint(part) for part in subschemas(schema)):
        return function
    text = _json(schema)
    description = function.get("description") or ""
    with contextlib.suppress(_CannotInline, RecursionError):
        inlined = _Inliner(schema, hidden, MAX_GROWTH * len(text)).inline(schema)
        rewritten = {**function, "description": description, "parameters": inlined}
        prompt = render(rewritten)
        if prompt is not None and _names(inlined) <= _words(prompt):
            return rewritten
    return {**function, "description": f"{description}\nThe JSON schema of its arguments: {text}".lstrip()}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def _names(schema: Schema) -> set[str]:
    """Return the words in the names of a schema's fields and in its listed values."""
    lists = (part.get(keyword) for part in subschemas(schema) for keyword in ("properties", "enum"))
    names = (name for found in lists if isinstance(found, dict | list) for name in found)
    return _words(" ".join(str(name) for name in names if isinstance(name, str) or type(name) is int))


def _with_note(schema: Schema, note: str) -> Schema:
    return {**schema, "description": f"{schema.get('description') or ''} {note}".lstrip()}


def _merged(inner: Schema, outer: Schema) -> Schema:
    """Combine two schemas that both apply. Where they differ, the outer one counts."""
    merged = inner | outer
    if isinstance(inner.get("properties"), dict) and isinstance(outer.get("properties"), dict):
        merged["properties"] = inner["properties"] | outer["properties"]
    if isinstance(inner.get("required"), list) and isinstance(outer.get("required"), list):
        merged["required"] = inner["required"] + outer["required"]
    return merged


def _without_union(schema: Schema, keyword: str) -> Schema:
    """Merge a union's options into the schema where one schema can say the same, and else describe them."""
    rest = {name: value for name, value in schema.items() if name != keyword}
    options = [option for option in schema[keyword] if isinstance(option, dict)]
    if any(option.get("type") == "null" for option in options):
        rest["nullable"] = True
        options = [option for option in options if option.get("type") != "null"]
    if len(options) == 1:
        return _merged(options[0], rest)
    if options and all(option.get("type") == "string" and isinstance(option.get("enum"), list) for option in options):
        return {"type": "string", "enum": [value for option in options for value in option["enum"]], **rest}
    # The union stays too, so that its names are looked for in the prompt.
    return _with_note(schema, f"{'All' if keyword == 'allOf' else 'One'} of: {_json(schema[keyword])}")


class _Inliner:
    """Copies a schema with each reference replaced by its target, and with the `hidden` unions merged."""

    def __init__(self, root: Schema, hidden: frozenset[str], max_chars: int) -> None:
        self._root = root
        self._hidden = hidden
        self._chars_left = max_chars
        self._enclosing = {id(root)}  # the targets that are being copied

    def inline(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.inline(part) for part in schema]
        if not isinstance(schema, dict):
            return schema
        copied = {name: value for name, value in schema.items() if name not in ("$ref", "$defs", "definitions")}
        for keyword in copied.keys() & {*_UNIONS, "items", "prefixItems", "additionalProperties"}:
            copied[keyword] = self.inline(copied[keyword])
        for keyword in "properties", "patternProperties":
            if isinstance(copied.get(keyword), dict):
                copied[keyword] = {name: self.inline(part) for name, part in copied[keyword].items()}
        if "$ref" in schema:
            copied = _merged(self._target(schema), copied)
        if isinstance(copied.get("const"), str):
            copied |= {"type": "string", "enum": [copied.pop("const")]}
        for keyword in _UNIONS:
            if keyword in self._hidden and keyword in schema and isinstance(copied[keyword], list):
                copied = _without_union(copied, keyword)
                self._spend(len(str(copied.get("description", ""))))  # nested unions quote each other's notes
        if ("enum" in copied or "oneOf" in copied) and not isinstance(copied.get("default", ""), str):
            default = copied.pop("default")  # gpt-oss's template fails on it
            copied = _with_note(copied, f"Default: {_json(default)}.")
        return copied

    def _target(self, schema: Schema) -> Schema:
        """Return a copy of what a `$ref` points to. A reference to an enclosing schema becomes a note."""
        reference = str(schema["$ref"])
        target = referent(schema, self._root) if reference.partition("/")[0] == "#" else None
        if not isinstance(target, dict):
            raise _CannotInline
        if id(target) in self._enclosing:
            name = "set of arguments" if target is self._root else reference.rpartition("/")[2]
            self._spend(len(name))
            return {"type": "object", "description": f"Another {name}, with the same fields as the one around it."}
        self._spend(len(_json(target)))
        self._enclosing.add(id(target))
        copied = self.inline(target)
        self._enclosing.remove(id(target))
        return copied

    def _spend(self, chars: int) -> None:
        self._chars_left -= chars
        if self._chars_left < 0:
            raise _CannotInline
