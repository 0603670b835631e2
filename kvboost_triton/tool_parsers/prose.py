"""Follows the text between calls, to tell a call from an example or a mention of one."""

from __future__ import annotations

import re

_PARTS = re.compile(r"`+|~+|\n|[^`~\n]+")
_FENCE_LENGTH = 3
_SENTENCE_ENDS = frozenset(".!?:>\u3002\uff01\uff1f\uff1a")


class Prose:
    """Tracks whether the end of a Markdown text is inside code, or in the middle of a sentence."""

    def __init__(self) -> None:
        self._opening = ""  # the run that opened the present code
        self._is_on_opening_line = False
        self._run_character = ""  # a run of backticks or tildes counts once it has ended
        self._run_length = 0
        self._run_starts_line = False
        self._last_character = ""  # empty while the line is blank

    def add(self, text: str) -> None:
        for part in _PARTS.findall(text):
            if part[0] != self._run_character:
                self._end_run()
            if part[0] in "`~":
                if not self._run_character:
                    self._run_character = part[0]
                    self._run_starts_line = not self._last_character
                self._run_length += len(part)
            if part == "\n":
                self._end_line()
            elif self._last_character or not part.isspace():
                self._last_character = part[-1]

    def add_call(self) -> None:
        self._end_run()
        self._end_line()

    def is_in_code(self) -> bool:
        """Return whether a mark that comes next is in a fence or in inline code."""
        self._end_run()
        return bool(self._opening)

    def is_in_a_sentence(self) -> bool:
        return bool(self._last_character) and self._last_character not in _SENTENCE_ENDS

    def _end_line(self) -> None:
        self._last_character = ""
        self._is_on_opening_line = False
        if len(self._opening) < _FENCE_LENGTH:
            self._opening = ""

    def _end_run(self) -> None:
        run = self._run_character * self._run_length
        self._run_character = ""
        self._run_length = 0
        if not self._opening:
            if run.startswith("`") or (len(run) >= _FENCE_LENGTH and self._run_starts_line):
                self._opening = run
                self._is_on_opening_line = True
        elif self._is_on_opening_line:
            if run == self._opening:
                self._opening = ""
        elif self._run_starts_line and run.startswith(self._opening):
            self._opening = ""
