"""Describes the form that an answer must have, as plain data from which the helper process writes grammars."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class JsonValue(NamedTuple):
    """A JSON value in an answer: the answer itself, or a tool's arguments."""

    schema: Any  # None allows any value
    strict: bool = True  # if not, what cannot be enforced is left out and nothing is refused
    tool: str | None = None  # the tool whose arguments these are


class AnswerLayout(NamedTuple):
    """Describes one grammar: a regex, or else a JSON value or a call to any of some tools."""

    value: JsonValue | None = None
    tools: Sequence[JsonValue] = ()
    before: str | None = None  # a pattern that may come first. None is the space that follows a model's thinking
    more: bool = False  # several may come, each on a line
    regex: str | None = None
    any_name: bool = False  # a call may also name a tool that is not among `tools`, with any arguments

    def strict_only(self) -> AnswerLayout:
        """Return this layout without the schemas that are not strict."""

        def unless_lenient(value: JsonValue) -> JsonValue:
            return value if value.strict else value._replace(schema=None)

        return self._replace(
            value=unless_lenient(self.value) if self.value else None,
            tools=[unless_lenient(tool) for tool in self.tools],
        )


class GrammarText(NamedTuple):
    """A grammar that is known to compile within the limits."""

    text: str
    fallback: str | None = None  # holds only the strict values. It takes over if `text` fails during an answer
