"""How a model marks its thinking, going by its chat template."""

from __future__ import annotations

import re
from typing import Any, NamedTuple


class Marks(NamedTuple):
    open: str
    close: str
    label: str = ""  # follows the opening mark

    @property
    def answer_start(self) -> str:
        """A pattern for the text after which the answer begins."""
        return r"(<\|channel\|>final|to=user).{0,40}?<\|message\|>" if self is HARMONY else re.escape(self.close)


THINK, HARMONY = Marks("<think>", "</think>"), Marks("<|channel|>", "<|message|>")  # gpt-oss and Muse write in channels
_KNOWN = HARMONY, Marks("<|channel>", "<channel|>", "thought"), Marks("[THINK]", "[/THINK]"), THINK


def template_text(template: Any) -> str:
    return (template.get("tool_use") or template.get("default", "")) if isinstance(template, dict) else template or ""


def marks_of(tokenizer: Any) -> Marks | None:
    """None for a model that does not think."""
    text = template_text(tokenizer.chat_template)
    return next((marks for marks in _KNOWN if marks.open in text or marks.close in text), None)


def is_open(marks: Marks, ending: str) -> bool:
    """Whether an answer begins as thinking, given what the prompt has of the assistant's turn."""
    if marks is HARMONY:
        return not re.search(marks.answer_start, ending)
    return ending.rfind(marks.open) > ending.rfind(marks.close)
