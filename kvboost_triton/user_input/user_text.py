"""Turns the files, standard input and environment variables that a user gives into text and JSON."""

from __future__ import annotations

import io
import json
import os
from pathlib import Path
from typing import Any

BYTE_ORDER_MARK = "\ufeff"


def decode(data: bytes, source: str) -> str:
    """Return UTF-8 text without its byte-order mark and with Unix line ends. An error names `source`."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _not_utf8(source, error.object[error.start], line) from None
    if "\0" in text:  # valid, but it is what UTF-16 and binary files look like
        raise _not_utf8(source, 0, text.count("\n", 0, text.index("\0")) + 1)
    return text


def _not_utf8(source: str, byte: int, line: int) -> ValueError:
    return ValueError(
        f"{source} must be UTF-8 text, and line {line} has the byte {byte:#04x}. "
        "If it is in another encoding, such as UTF-16 or Latin-1, save it as UTF-8"
    )


def from_shell(value: str, source: str) -> str:
    """Return the text of an argument or an environment variable, which `$(cat FILE)` may have filled."""
    return decode(value.encode(errors="surrogateescape"), source)


def read(path: str | os.PathLike[str]) -> str:
    """Return a text file's contents."""
    return decode(Path(path).read_bytes(), os.fspath(path))


def parse_json(text: str, source: str) -> Any:
    """Return the value of a JSON text. An error names `source` and the line to mend."""
    if not text.strip():
        raise ValueError(f"{source} is empty, and has to hold JSON: write it or download it again")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{source} is damaged: it is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). "
            "Mend that line, or download the file again"
        ) from None


def read_json(path: str | os.PathLike[str]) -> Any:
    """Return a JSON file's value."""
    return parse_json(read(path), os.fspath(path))
