"""How single tokens are written in an answer's logprobs."""

from __future__ import annotations

import functools
import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Spelling:
    """Each token's own bytes, which decoding it alone would not give: part of a character, or a leading space."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = set(tokenizer.get_added_vocab())
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        self._alphabet = (
            {char: byte for byte, char in bytes_to_unicode().items()} if "ByteLevel" in repr(decoder) else {}
        )
        added = tokenizer.added_tokens_decoder.items()
        self.special: dict[int | None, str] = {id_: token.content for id_, token in added if token.special}
        self.bytes_of = functools.lru_cache(1 << 16)(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        name = (self._tokenizer.convert_ids_to_tokens(token) or "") if token < len(self._tokenizer) else ""
        if name in self._added:
            return name.encode()
        if self._alphabet:
            return b"".join(bytes([self._alphabet[char]]) if char in self._alphabet else char.encode() for char in name)
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", name)
        return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")

    def entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.text_of(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": [*self.bytes_of(token)]}
