"""Finds the marks that a model writes around its thinking, and tells thinking from the answer by them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple


class Marks(NamedTuple):
    """Holds the strings that open and close a model's thinking."""

    open: str
    close: str
    label: str = ""  # follows the opening mark

    @property
    def answer_start(self) -> str:
        """Return a regex for the text after which the answer begins."""
        return r"(<\|channel\|>final|to=user).{0,40}?<\|message\|>" if self is HARMONY else re.escape(self.close)


class Thought(NamedTuple):
    """A piece of an answer's thinking."""

    text: str


THINK = Marks("<think>", "</think>")
# gpt-oss and Muse write an answer as messages. Each has a header that names its channel or its recipient.
HARMONY = Marks("<|channel|>", "<|message|>")
_KNOWN = HARMONY, Marks("<|channel>", "<channel|>", "thought"), Marks("[THINK]", "[/THINK]"), THINK

MESSAGE_ENDS = "<|end|>", "<|call|>", "<|return|>", "<|eom|>", "<|eot|>"
HEADER_STARTS = "<|start|>", HARMONY.open
CHANNEL_MARKS = (*HEADER_STARTS, HARMONY.close, "<|constrain|>", *MESSAGE_ENDS)
_RECIPIENT = re.compile(r"to=(?!(?:self|user|assistant)(?:[\s<]|$))(?:functions\.)?([^\s<{]+)")
_HEADER_FIELD = r"<\|(?:start|channel|constrain)\|>(?:assistant|analysis|commentary|final|\w*+$)?|to=[^\s<{]*+|json\b"
_HEADER_FIELDS = re.compile(rf"(?:\s++|{_HEADER_FIELD}|(?:t|to|j|js|jso)$)*+")  # the last may be cut off


def template_text(template: Any) -> str:
    """Return the text of a chat template. Of several named templates, the one for tool use is preferred."""
    if isinstance(template, dict):
        return template.get("tool_use") or template.get("default", "")
    return template or ""


def marks_of(tokenizer: Any) -> Marks | None:
    """Return the marks that the tokenizer's chat template mentions, or None for a model that does not think."""
    text = template_text(tokenizer.chat_template)
    return next((marks for marks in _KNOWN if marks.open in text or marks.close in text), None)


def is_open(marks: Marks, ending: str) -> bool:
    """Return whether an answer begins as thinking. `ending` is the start of the assistant's turn in the prompt."""
    if marks is HARMONY:
        return not re.search(marks.answer_start, ending)
    return ending.rfind(marks.open) > ending.rfind(marks.close)


def thinking_header(has_grammar: bool) -> re.Pattern[str]:
    """Return a regex that finds whether a message's header marks it as thinking.

    A grammar constrains only the final message, so under one a preamble ("commentary") counts as thinking too.
    """
    return re.compile(r"to=self\b|\|>analysis" + (r"|\|>commentary" if has_grammar else ""))


def recipient_of(header: str) -> str:
    """Return the function that a message's header names, or an empty string."""
    found = _RECIPIENT.search(header)
    return found[1] if found else ""


def split_header(text: str) -> tuple[str, str]:
    """Return a header and the message after it, where the model left out the mark between them."""
    fields = _HEADER_FIELDS.match(text)
    return (fields[0], text[fields.end() :]) if fields else (text, "")
