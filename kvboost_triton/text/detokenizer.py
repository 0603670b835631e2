"""Turns generated tokens into text as they come, and finds stop strings in it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerFast


def _decoder(tokenizer: Any) -> Callable[[list[int]], str]:
    """The tokenizer's `decode`, or its backend's where transformers would only pass the call on, five times slower."""
    kind, base = type(tokenizer), PreTrainedTokenizerFast
    if issubclass(kind, base) and kind.decode is base.decode and kind._decode is base._decode:
        return tokenizer.backend_tokenizer.decode
    return functools.partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class Detokenizer:
    """Gives out only whole characters, and nothing that could be the start of a stop string.

    It works through `decode` alone, which tokenizers with code of their own also have. The tokenizers library's
    `DecodeStream` does not serve those, and cannot give up at the end what it has held back.
    """

    def __init__(self, tokenizer: Any, stop: tuple[str, ...]) -> None:
        self.stopped = False
        self._to_text, self._stop = _decoder(tokenizer), stop
        # A token's text can depend on the token before it, so the window starts with some already given out.
        self._window: list[int] = []
        self._old_tokens = 0
        self._old_chars = 0
        self._held = ""

    def add(self, token: int) -> str:
        self._window.append(token)
        decoded = self._decode()
        whole = decoded.rstrip("\ufffd")  # the bytes so far of an unfinished character
        fresh = whole[self._old_chars :]
        self._old_chars += len(fresh)
        if fresh and whole == decoded:
            del self._window[: self._old_tokens]
            self._old_tokens, self._old_chars = len(self._window), len(self._decode())
        return self._release(fresh)

    def finish(self) -> str:
        """Whatever was held back."""
        if self.stopped:
            return ""
        text = self._release(self._decode()[self._old_chars :])
        return text + self._held

    def _decode(self) -> str:
        return self._to_text(self._window)

    def _release(self, fresh: str) -> str:
        if not self._stop:
            return fresh
        text = self._held + fresh
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        cut = next(doubtful, len(text))
        self._held = text[cut:]
        return text[:cut]


def clause_ends(tokenizer: Any) -> Callable[[int], bool]:
    """Tells whether a token ends in punctuation or a line break."""
    marks = tuple(".,;:!?\n\u3002\uff0c\uff1b\uff1a\uff01\uff1f")
    return functools.cache(lambda token: tokenizer.decode([token]).rstrip(" ").endswith(marks))
