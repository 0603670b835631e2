"""Refuses JSON that would take long to parse. The parser holds Python's lock, so no thread could hide that."""

from __future__ import annotations

import json

import numpy as np

from kvboost_triton.server.errors import ApiError

MAX_NODES = 200_000  # objects, lists and keys
MAX_VALUES = 1_100_000  # enough for a context of a million token ids


def check(text: bytes, what: str, param: str | None = None) -> None:
    """Count the punctuation outside strings, which is quick."""
    if len(text) <= MAX_NODES:
        return
    if not (encoding := json.detect_encoding(text)).startswith("utf-8"):
        text = text.decode(encoding, "replace").encode()
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    if sum(np.count_nonzero(outside == mark) for mark in b"{[:") > MAX_NODES:
        raise ApiError(400, f"there are over {MAX_NODES} objects, lists and keys in {what}", param, "too_many_items")
    if np.count_nonzero(outside == ord(",")) > MAX_VALUES:
        raise ApiError(400, f"there are over {MAX_VALUES} values in {what}", param, "too_many_items")
