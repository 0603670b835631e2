"""Writes a request's grammars, and test-compiles each. It runs in the helper process, since a compilation can hang.

If the process is killed, the writer runs again with the verdicts so far. It is deterministic, so it then skips the
compilation that hung.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvboost_triton.text import lark, schema_faults, schema_rewrites, unions
from kvboost_triton.text.layouts import AnswerLayout, GrammarText, JsonValue
from kvboost_triton.text.schema_faults import TOO_COSTLY
from kvboost_triton.text.unions import Schema

MAX_CHARS = 256 << 10  # in a regex, or in one schema without its annotations
MAX_GRAMMAR_CHARS = 4 << 20
MAX_LENIENT = 600  # schemas that are enforced and not strict. A grammar has room for about 800 typical tools
# Limits in seconds of CPU time.
PIECE_SECONDS = 0.5  # to compile a few keywords
SCHEMA_SECONDS = 2.0  # to compile one schema or regex
SEARCH_SECONDS = 5.0  # for all tries of one schema
SCHEMAS_SECONDS = 10.0  # for all tries of a request's schemas
GRAMMARS_SECONDS = 8.0  # to compile a request's schemas together
_SHARE_FOR_ONE_GRAMMAR = 0.75  # of GRAMMARS_SECONDS, which leaves time for a weaker grammar
_SECONDS_PER_CHAR = 1e-7  # what it costs to write a schema out, even if the verdict on it is known


class CompileVerdict(NamedTuple):
    cause: str | None  # why the grammar does not compile
    seconds: float


class _Enforced(NamedTuple):
    """Holds a value's rule in three strengths. A strict value has the same rule in all."""

    full: str
    outline: str
    free: str


class _OutOfTime(Exception):
    pass


class GrammarWriter:
    """Writes one request's grammars. `compile(digest, grammar, seconds)` tries a grammar that has no verdict yet."""

    def __init__(
        self, verdicts: Mapping[str, CompileVerdict], compile: Callable[[str, str, float], CompileVerdict]
    ) -> None:
        self._verdicts = dict(verdicts)
        self._compile = compile
        self._counted: set[str] = set()
        self._spent = 0.0
        self._deadline = 0.0

    def write(self, layouts: Sequence[AnswerLayout]) -> list[GrammarText]:
        """Return a grammar for each layout. Raises `ValueError` for what is strict and cannot be enforced."""
        values = {id(value): value for layout in layouts for value in [layout.value, *layout.tools] if value}
        strict = [value for value in values.values() if value.strict]
        lenient = [value for value in values.values() if not value.strict]
        # The strict ones come first, so that the others cannot use up their time.
        rules = {id(value): self._enforced(value) for value in strict + lenient[:MAX_LENIENT]}
        rules |= {id(value): self._enforced(value._replace(schema=None)) for value in lenient[MAX_LENIENT:]}
        choices = [_grammars(layout, rules) for layout in layouts]
        self._deadline = self._spent + GRAMMARS_SECONDS
        for layout, grammars in zip(layouts, choices, strict=True):
            self._require(layout, grammars[-1])
        return [self._strongest(grammars) for grammars in choices]

    def _try(self, grammar: str, seconds: float, max_chars: int) -> str | None:
        """Return why a grammar does not compile within the limits, or None if it does."""
        if len(grammar) > max_chars:
            return f"it has {len(grammar)} characters, over the limit of {max_chars}"
        digest = hashlib.blake2b(f"{seconds} {grammar}".encode(errors="replace"), digest_size=16).hexdigest()
        if digest not in self._verdicts:
            self._verdicts[digest] = self._compile(digest, grammar, seconds)
        verdict = self._verdicts[digest]
        if digest not in self._counted:
            self._counted.add(digest)
            self._spent += verdict.seconds
        return verdict.cause

    def _check(self, schema: Schema, is_piece: bool = False) -> str | None:
        """Return why a schema does not compile, or None if it does. A piece of one gets less time."""
        if self._spent > self._deadline:
            raise _OutOfTime
        try:
            rule = lark.of_schema(schema)
        except RecursionError:
            return "it is nested too deeply"
        self._spent += len(rule) * _SECONDS_PER_CHAR
        return self._try(lark.of_values(rule, ()), PIECE_SECONDS if is_piece else SCHEMA_SECONDS, MAX_CHARS)

    def _enforced(self, value: JsonValue) -> _Enforced:
        free = lark.of_schema({} if value.tool is None else {"type": "object"})
        if value.schema is None:
            return _Enforced(free, free, free)
        self._deadline = min(self._spent + SEARCH_SECONDS, SCHEMAS_SECONDS)
        if value.strict:
            rule = lark.of_schema(self._strict(value))
            return _Enforced(rule, rule, rule)
        try:
            schema = json.loads(value.schema)
            schema_rewrites.rewrite(schema)
        except RecursionError:
            return _Enforced(free, free, free)
        schema = _typed(schema, value)
        if self._loosen(schema):
            outline = schema_faults.outline(schema, required_only=True)
            return _Enforced(lark.of_schema(schema), lark.of_schema(outline), free)
        outline = schema_faults.outline(schema)
        self._deadline = SCHEMAS_SECONDS
        rule = lark.of_schema(outline) if self._loosen(outline) else free
        return _Enforced(rule, rule, free)

    def _loosen(self, schema: Schema) -> bool:
        """Leave out of a schema what cannot be enforced, and return whether the rest compiles."""
        try:
            schema_faults.leave_out_usual_faults(schema, self._check)
            if not self._check(schema):
                return True
            for _ in schema_faults.faults(schema, self._check):
                pass
            return not self._check(schema)
        except _OutOfTime:
            return False

    def _strict(self, value: JsonValue) -> Schema:
        """Return a strict value's schema as llguidance takes it, or raise a `ValueError` that names its fault."""
        subject = "the schema" if value.tool is None else f"the schema of the tool {value.tool!r}"
        cause = None
        try:
            schema = json.loads(value.schema)
            parents = schema_faults.parents_in(schema)  # now, so that a pointer is one into the caller's schema
            schema_rewrites.rewrite(schema)
            # A tool's schema is also tried as it stands, since the added type can be the fault.
            for candidate in _typed(schema, value), schema:
                cause = self._check(candidate)
                if not cause:
                    return candidate
            is_too_long = len(lark.of_schema(schema)) > MAX_CHARS
            faults = () if is_too_long else schema_faults.faults(schema, self._check)
            for fault in faults:
                if fault.cause == cause:  # another may lie where it does no harm, as in an unused definition
                    raise ValueError(
                        f"{subject} cannot be used, because of {fault.keyword!r} at "
                        f"{schema_faults.pointer(fault, parents)}: {cause}. "
                        'Change or remove that keyword, or in a request to the server set "strict": false'
                    )
        except _OutOfTime:
            cause = cause or "the request's schemas together take too long to compile"
        except RecursionError:
            cause = "it is nested too deeply"
        raise ValueError(
            f'{subject} cannot be used: {cause}. Simplify it, or in a request to the server set "strict": false'
        )

    def _require(self, layout: AnswerLayout, grammar: str) -> None:
        """Raise a ValueError unless a layout's weakest grammar compiles."""
        if layout.regex is not None:
            if cause := self._try(grammar, SCHEMA_SECONDS, MAX_CHARS):
                raise ValueError(f"the regex cannot be used: {cause}")
        elif layout.tools and (cause := self._try_together(grammar)):  # a value alone has been tried already
            raise ValueError(f"the schemas cannot be used together: {cause}. Send fewer, or make fewer of them strict")

    def _try_together(self, grammar: str) -> str | None:
        if self._spent > self._deadline:
            return TOO_COSTLY
        return self._try(grammar, GRAMMARS_SECONDS * _SHARE_FOR_ONE_GRAMMAR, MAX_GRAMMAR_CHARS)

    def _strongest(self, grammars: Sequence[str]) -> GrammarText:
        """Return the first grammar that compiles, with the weakest as its fallback."""
        *stronger, weakest = grammars
        for grammar in stronger:
            if not self._try_together(grammar):
                return GrammarText(grammar, weakest)
        return GrammarText(weakest)


def _typed(schema: Schema, value: JsonValue) -> Schema:
    """Return a schema that allows only objects if it is for a tool's arguments."""
    if value.tool is None or "type" in schema:
        return schema
    target = unions.referent(schema, schema)
    if isinstance(target, dict) and target.get("type") == "object":
        return schema
    return {"type": "object", **schema}


def _grammars(layout: AnswerLayout, rules: Mapping[int, _Enforced]) -> list[str]:
    """Return the grammars that could serve a layout, from the strongest to the weakest."""
    if layout.regex is not None:
        return [lark.of_regex(layout.regex)]
    reserved = [str(value.tool) for value in layout.tools if value.strict and layout.any_name]
    grammars = []
    for strength in range(len(_Enforced._fields)):
        answer = rules[id(layout.value)][strength] if layout.value else None
        tools = [(str(value.tool), rules[id(value)][strength]) for value in layout.tools]
        grammars.append(lark.of_values(answer, tools, layout.before or "", layout.more, reserved))
    return [grammar for grammar in dict.fromkeys(grammars) if grammar != grammars[-1]] + grammars[-1:]
