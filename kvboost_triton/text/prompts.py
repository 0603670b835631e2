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

import jinja2
import numpy as np

from kvboost_triton.batch import Tokens
from kvboost_triton.options import GenerationMode, RequestOptions
from kvboost_triton.results import PromptTooLong
from kvboost_triton.text.segments import Segments

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
_KINDS = "a prompt must be a string, a list of token ids or a list of chat messages"
_DEFAULTS = RequestOptions()


class Landmarks(NamedTuple):
    """Positions in a chat's prompt at which a later one is likely to part from it."""

    system_end: int | None = None
    header_start: int | None = None  # of the answer
    drops_header: bool = False  # the next turn's prompt will not have it, and so cannot go on from the answer


def _question(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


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


def _with_plain_content(message: Mapping[str, Any], index: int) -> Mapping[str, Any]:
    """Join a message's text parts by line breaks, since most templates take only a string."""
    if not isinstance(parts := message.get("content"), list | tuple):
        return message
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f"the 'content' of chat message {index} has a part of type {kind!r}, and only text is taken"
            )
    return {**message, "content": "\n".join(part["text"] for part in parts)}


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        limit: int,
        limit_name: str,
        placeholders: Mapping[int, str] | None = None,
    ) -> None:
        self._placeholders = placeholders or {}  # the ids that stand for an image or a sound, and which
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        # Truncation is state of a tokenizer, which the caller may be setting in another thread.
        self.segments = Segments(copy.deepcopy(tokenizer))
        self._limit, self._limit_name = limit, limit_name

    def encode(self, prompt: Any, options: RequestOptions = _DEFAULTS, *, reply: bool = True) -> Tokens:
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
        if options.tools and not isinstance(prompt[0], Mapping):
            raise ValueError("tools go through the chat template, so the prompt must be a list of chat messages")
        ids: Sequence[Any] = prompt
        if isinstance(prompt, str):
            # Text that has been through a chat template already carries its BOS.
            bos = self._tokenizer.bos_token
            ids = self._tokenize(prompt, options, special=not (bos and prompt.startswith(bos)))
        elif isinstance(prompt[0], Mapping):
            tools = list(options.tools) or None
            text = self._render(prompt, tools, True) if reply else self._render_history(prompt, tools)
            ids = self._tokenize(text, options, special=False)
        if not ids:
            raise ValueError("the prompt is empty: the tokenizer made no tokens of it")
        if len(ids) > self._limit:
            raise self._too_long(str(len(ids)))
        tokens = self._checked(ids)
        for token, kind in () if is_chat(prompt) else self._placeholders.items():  # a message's text is text
            if token in np.frombuffer(tokens, np.int32):
                raise ValueError(
                    f"the prompt holds the placeholder for {kind}, token {token}, and the engine takes only text"
                )
        return tokens

    def landmarks(self, messages: Sequence[Any], tokens: Tokens, options: RequestOptions, reply: bool) -> Landmarks:
        """Find them by rendering the chat with another question, and without the answer's header."""
        tools = list(options.tools) or None
        text = self._render(messages, tools, True) if reply else self._render_history(messages, tools)

        def parting(other: Sequence[Any]) -> int | None:
            with contextlib.suppress(ValueError):  # the template may refuse it
                shared = os.path.commonprefix([text, self._render(other, tools, False)])  # noqa: RUF071
                ids = self._tokenize(shared, options, special=False)
                differing = np.flatnonzero(np.array(ids[: len(tokens)]) != np.array(tokens[: len(ids)]))
                return int(min(len(ids), len(tokens) - 1, *differing[:1]))
            return None

        system = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        drops_header = False
        if reply and not tools:  # a tool's result may follow instead, before which templates keep the thinking
            with contextlib.suppress(ValueError):
                turn = [{"role": "assistant", "content": "An answer."}, _question("?")]
                drops_header = not self._render([*messages, *turn], None, False).startswith(text)
        return Landmarks(parting([*system, _question("\ue000")]), parting(messages) if reply else None, drops_header)

    def _render_history(self, messages: Sequence[Any], tools: list[Any] | None) -> str:
        """Messages as they will stand before a question. Some templates refuse them alone, or end them otherwise."""
        try:
            followed = [self._render([*messages, _question(text)], tools, False) for text in "ab"]
        except ValueError:
            return self._render(messages, tools, False)
        with contextlib.suppress(ValueError):
            if followed[0].startswith(alone := self._render(messages, tools, False)):
                return alone
        return os.path.commonprefix(followed)  # noqa: RUF071

    def _render(self, messages: Sequence[Any], tools: list[Any] | None, reply: bool) -> str:
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise ValueError(f"chat message {index} must be a dict with a 'role' and a 'content'")
            if message.get("images") or message.get("audio"):
                raise ValueError(f"chat message {index} holds an image or a sound, and only text is taken")
            if not isinstance(message.get("content"), str | list | tuple) and not message.get("tool_calls"):
                raise ValueError(f"the 'content' of chat message {index} must be a string or a list of text parts")
        messages = [_with_plain_content(message, index) for index, message in enumerate(messages)]
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("this tokenizer has no chat template: give the prompt as a string")
        if tools and "tools" not in self._tokenizer.get_chat_template(tools=tools):
            raise ValueError("the model's chat template takes no tools")
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tools, tokenize=False, add_generation_prompt=reply
            )
        except (jinja2.TemplateError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"the model's chat template refused the messages: {error}") from error

    def _tokenize(self, text: str, options: RequestOptions, special: bool) -> Tokens:
        # A text far over the limit is refused from its beginning alone. The margin covers the cut's effect.
        length = 8 * self._limit + 4096
        while True:
            piece = text[:length]
            try:
                piece.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"the prompt is not valid Unicode: {error}") from None
            ids = self.segments.encode(piece, special, options.cache_salt, options.mode != GenerationMode.BASELINE)
            if length >= len(text):
                return ids
            if len(ids) > self._limit + 256:
                raise self._too_long(f"more than {self._limit}")
            length *= 2

    def _checked(self, ids: Sequence[Any]) -> Tokens:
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
