"""Reads the values of `--warm`, each of which is a file's name or the text itself."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from kvboost_triton.user_input import user_text

_FILE_NAME = re.compile(r"\S*\.[A-Za-z][A-Za-z0-9]{0,7}")  # one word with an extension
_PERHAPS_A_PATH = re.compile(r"\S+|((~|\.{0,2})/|[A-Za-z]:\\).*|.*\.[A-Za-z][A-Za-z0-9]{0,7}")
_LONGEST_PATH = 255
_log = logging.getLogger("kvboost_triton")


class WarmText(NamedTuple):
    source: str  # for messages
    text: str


def read(value: str) -> WarmText:
    """Return the text that a value stands for.

    Line breaks at its end are dropped, so that it is a prefix of what clients send with them or without.
    """
    path = os.path.expanduser(value)  # noqa: PTH111 (pathlib raises for a text that begins with ~)
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for a long text)
        raise ValueError(f"--warm {value} is a folder: give each of its files with a --warm of its own")
    if os.path.exists(path):  # noqa: PTH110
        source = f"--warm {value}"
        text = user_text.read(path)
    else:
        source = f"--warm {value[:40]!r}"
        text = user_text.from_shell(value, source)
        _notice_missing_file(text.strip(), path)
    if not text.strip():
        raise ValueError(f"{source} is empty: give a text or a file that holds one, or leave the flag out")
    return WarmText(source, text.rstrip("\n"))


def _notice_missing_file(text: str, path: str) -> None:
    """Refuse a text that can only be a mistyped file name, and warn of one that may be."""
    if len(text) > _LONGEST_PATH:
        return
    if text.isascii() and _FILE_NAME.fullmatch(text):
        raise ValueError(f"--warm {text}: there is no file {Path(path).absolute()}. Give a file's path, or the text")
    if _PERHAPS_A_PATH.fullmatch(text):
        _log.warning("kvboost-triton: warning: --warm %r names no file, so it is cached as text", text)
