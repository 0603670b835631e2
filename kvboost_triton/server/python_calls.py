"""Reads calls that a model has written as Python, with literals for named arguments. Nothing is run."""

from __future__ import annotations

import ast
import json
import re
from typing import Any

# A string; the name of a tool or a parameter, which need not be one that Python takes; or a line's indent.
_PIECE = re.compile(r"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')|(?<![\w.-])([\w.-]++)(?=\s*[(=])|(?<=\n)[ \t]+""", re.S)


def _value(node: ast.expr | None) -> Any:
    """JSON's words may stand for Python's."""
    match node:
        case ast.Name("true" | "false" | "null" as word):
            return json.loads(word)
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
    return ast.literal_eval(node or "")


def read(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Each call's name and arguments, from a list of calls or one on each line. Empty unless all of it is calls."""
    names: dict[str | None, str] = {}

    def as_python(found: re.Match[str]) -> str:
        if found[2]:
            names[stand_in := f"name{found.start()}"] = found[2]
            return stand_in
        return (found[1] or "").replace("\n", "\\n")

    def call(node: ast.AST) -> tuple[str, dict[str, Any]]:
        match node:
            case ast.Call(ast.Name(name), [], keywords):
                return names[name], {names[one.arg]: _value(one.value) for one in keywords}
        raise ValueError("not a call")

    try:
        lines = [
            line.value if isinstance(line, ast.Expr) else line for line in ast.parse(_PIECE.sub(as_python, text)).body
        ]
        return [call(node) for line in lines for node in getattr(line, "elts", [line])]
    except (ArithmeticError, KeyError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return []
