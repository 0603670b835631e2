"""Turns a prompt of any kind into checked token ids."""

from __future__ import annotations

import contextlib
import copy
import itertools
import numbers
import os
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kvboost_triton.batch import Tokens
from kvboost_triton.options import GenerationMode, RequestOptions
from kvboost_triton.results import PromptTooLong
from kvboost_triton.text import thinking
from kvboost_triton.text.segments import Segments
from kvboost_triton.text.template import BREAK, Conversation, Template, question

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
_KINDS = "a prompt must be a string, a list of token ids or a list of chat messages"
MOST_COUNTED = 1 << 20
_DEFAULTS = RequestOptions()


class Landmarks(NamedTuple):
    """Positions in a chat's prompt at which a later one is likely to part from it."""

    system_end: int | None = None
    header_start: int | None = None  # of the answer
    drops_header: bool = False  # the next turn's prompt will not have it, and so cannot go on from the answer


class Encoded(NamedTuple):
    tokens: Tokens
    ending: str | None = None  # what a chat's prompt has of the assistant's turn
    landmarks: Landmarks | None = None


def split_batch(batch: Any) -> list[list[int]]:
    """The prompts in a tokenizer's output or a 2-D array of ids, without their padding."""
    fields = batch if isinstance(batch, Mapping) else {"input_ids": batch}
    if "input_ids" not in fields:
        raise ValueError(f"{_KINDS}; a mapping must be a tokenizer's output, with input_ids")
    if others := [name for name in fields if name.startswith(("pixel_", "image_", "input_features", "audio_"))]:
        raise ValueError(f"the prompt holds {others[0]}, and the engine takes only text")

    def rows(values: Any) -> list[Any]:
        values = values.tolist() if hasattr(values, "tolist") else values
        return values if values and isinstance(values[0], Sequence) else [values]

    ids, masks = rows(fields["input_ids"]), fields.get("attention_mask")
    if masks is None:
        return ids
    if list(map(len, ids)) != list(map(len, masks := rows(masks))):
        raise ValueError("the prompt's attention_mask has another shape than its input_ids")
    return [list(itertools.compress(row, mask)) for row, mask in zip(ids, masks, strict=True)]


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        limit: int,
        limit_name: str,
        placeholders: Mapping[int, str] | None = None,
        finds_landmarks: bool = False,
    ) -> None:
        self._finds_landmarks, self._thinks = finds_landmarks, thinking.marks_of(tokenizer) is not None
        self._placeholders = placeholders or {}  # the ids that stand for an image or a sound, and which
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        # Truncation is state of a tokenizer, which the caller may be setting in another thread.
        self.segments, self.template = Segments(copy.deepcopy(tokenizer)), Template(tokenizer)
        self._limit, self._limit_name = limit, limit_name

    def encode(self, prompt: Any, options: RequestOptions = _DEFAULTS, *, reply: bool = True) -> Encoded:
        """Tokenise and check a prompt. With `reply`, a chat ends in the template's opening of an assistant's turn."""
        if isinstance(prompt, Mapping) or getattr(prompt, "ndim", None) == 2:
            if len(rows := split_batch(prompt)) != 1:
                raise ValueError(f"this is a batch of {len(rows)} prompts; generate_batch() takes several")
            prompt = rows[0]
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise ValueError(f"{_KINDS}, not {type(prompt).__name__}")
        if not prompt:
            raise ValueError("the prompt is empty")
        if isinstance(prompt[0], Mapping):
            return self._encode_chat(prompt, options, reply)
        for name in "tools", "chat_template_kwargs", "continue_final_message":
            if getattr(options, name):
                raise ValueError(f"{name} is for the chat template, so the prompt must be a list of chat messages")
        ids: Sequence[Any] = prompt
        if isinstance(prompt, str):
            # Text that has been through a chat template already carries its BOS.
            bos = self._tokenizer.bos_token
            ids = self.tokenize(prompt, options, special=not (bos and prompt.startswith(bos)))
        tokens = self._checked(ids)
        for token, kind in self._placeholders.items():
            if token in np.frombuffer(tokens, np.int32):
                raise ValueError(
                    f"the prompt holds the placeholder for {kind}, token {token}, and the engine takes only text"
                )
        return Encoded(tokens)

    def _encode_chat(self, messages: Sequence[Any], options: RequestOptions, reply: bool) -> Encoded:
        chat, continues = self.template.chat(messages, options), options.continue_final_message
        text = chat.render(not continues, continue_final_message=continues) if reply else chat.as_history()
        tokens = self._checked(self.tokenize(text, options, special=False))
        ending = chat.ending(text, continues) if reply and self._thinks else ""
        landmarks = self._landmarks(chat, text, tokens, options, reply) if self._finds_landmarks else None
        return Encoded(tokens, ending, landmarks)

    def _landmarks(
        self, chat: Conversation, text: str, tokens: Tokens, options: RequestOptions, reply: bool
    ) -> Landmarks:
        """Find them by rendering the chat with another question, without the answer's header, and with a next turn."""

        def parting(other: Sequence[Any]) -> int | None:
            with contextlib.suppress(ValueError):  # the template may refuse it
                shared = os.path.commonprefix([text, chat.render(False, other)])  # noqa: RUF071
                ids = self.tokenize(shared, options, special=False)
                differing = np.flatnonzero(np.array(ids[: len(tokens)]) != np.array(tokens[: len(ids)]))
                return int(min(len(ids), len(tokens) - 1, *differing[:1]))
            return None

        system = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), chat.messages))
        has_header, drops_header = reply and not options.continue_final_message, False
        # With tools, a result may follow instead of a question, and before that templates keep the thinking.
        if has_header and not options.tools:
            with contextlib.suppress(ValueError):
                turn = [{"role": "assistant", "content": "An answer."}, question("?")]
                drops_header = not chat.render(False, [*chat.messages, *turn]).startswith(text)
        return Landmarks(
            parting([*system, question("\ue000")]), parting(chat.messages) if has_header else None, drops_header
        )

    def unlimited(self) -> PromptEncoder:
        """The same, for counting tokens."""
        other = copy.copy(self)
        other._limit, other._limit_name = MOST_COUNTED, f"the {MOST_COUNTED} that are counted"
        return other

    def tokenize(self, text: str, options: RequestOptions, special: bool) -> Tokens:
        text = self.template.unescaped(text) if options.literal_messages and not special else text
        # A text far over the limit is refused from its beginning alone. The margin covers the cut's effect.
        length = 8 * self._limit + 4096
        while True:
            piece = text[:length]
            try:
                piece.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"the prompt is not valid Unicode: {error}") from None
            if options.literal_messages and not special and BREAK in piece:
                ids = self.template.encode_broken(piece)
            else:
                ids = self.segments.encode(piece, special, options.cache_salt, options.mode != GenerationMode.BASELINE)
            if length >= len(text):
                return ids
            if len(ids) > self._limit + 256:
                raise self._too_long(f"more than {self._limit}")
            length *= 2

    def _checked(self, ids: Sequence[Any]) -> Tokens:
        if not ids:
            raise ValueError("the prompt is empty: the tokenizer made no tokens of it")
        if len(ids) > self._limit:
            raise self._too_long(str(len(ids)))
        with contextlib.suppress(struct.error, TypeError):
            # Three times as fast as array("i", ids). It lets a bool through, which can only be a 0 or a 1.
            tokens = ids if isinstance(ids, array) else array("i", struct.pack(f"{len(ids)}i", *ids))
            values = np.frombuffer(tokens, np.uint32)
            doubtful = map(ids.__getitem__, np.flatnonzero(values < 2).tolist())
            if values.max() < self._vocab_size and bool not in map(type, doubtful):
                return tokens
        for kind in set(map(type, ids)):
            if kind is bool or not issubclass(kind, numbers.Integral):
                hint = "; generate_batch() takes several prompts" if issubclass(kind, str | list) else ""
                raise ValueError(f"{_KINDS}, and this list holds a {kind.__name__}{hint}")
        wrong = next(token for token in ids if not 0 <= token < self._vocab_size)
        raise ValueError(f"token id {wrong} is out of range: the model's ids are 0 to {self._vocab_size - 1}")

    def _too_long(self, count: str) -> PromptTooLong:
        return PromptTooLong(f"the prompt has {count} tokens, over {self._limit_name}")
