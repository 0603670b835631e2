"""Writes grammars in llguidance's dialect of Lark, and makes matchers of them within fixed limits."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kvboost_triton.text import unions

MAX_FORCED_CHARS = 4096
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Where only one text can follow, llguidance works all of it out in one mask, to pick its usual tokens. No limit of its
# own stops that, so a grammar that may force a long text turns it off.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_ANY_NAME = r"/\x22[A-Za-z0-9_.:\x2f-]{1,128}\x22/"  # without escapes, which could spell a reserved name
_STACK_LOCK = threading.Lock()


def of_schema(schema: unions.Schema) -> str:
    """Return the right-hand side of a rule for one JSON value."""
    return "%json " + json.dumps({**schema, "x-guidance": _STYLE}, separators=(",", ":"))


def of_regex(regex: str) -> str:
    """Return the grammar for an answer that matches a regex."""
    from llguidance import regex_to_lark

    header = _NO_FORCING if _may_be_long(regex) else ""
    return f"{header}start: /{regex_to_lark(regex, '') or '(?:)'}/"


def of_values(
    answer: str | None,
    tools: Sequence[tuple[str, str]],
    before: str = "",
    more: bool = False,
    reserved: Sequence[str] = (),
) -> str:
    """Return the grammar for an answer or a call, or for `more` of them on a line each, after an optional pattern.

    `answer` and each tool's arguments come from `of_schema`. Each stays a document of its own, so that its references
    mean what they mean when it stands alone. If names are `reserved`, a call may have any other name with any object.
    """
    names_by_arguments: dict[str, list[str]] = {}
    for name, arguments in tools:
        names_by_arguments.setdefault(arguments, []).append(_literal(name))
    if reserved:
        other_names = f"({_ANY_NAME} & ~({' | '.join(map(_literal, reserved))}))"
        names_by_arguments.setdefault(of_schema({"type": "object"}), []).append(other_names)
    start = f"/{before}/? value" if before else "value"
    values = [rule for rule, is_given in [("answer", answer), ("call", tools)] if is_given]
    lines = [f'start: {start} ("\\n" value)*' if more else f"start: {start}", f"value: {' | '.join(values)}"]
    if answer:
        lines.append(f"answer: {answer}")
    if tools:
        # The lexer is greedy, so a call is cut into the same lexemes as an answer that begins like one.
        lines.append(r'call: "{" "\"name\"" /: ?/ tool "}"')
        lines.append("tool: " + " | ".join(f"tool{number}" for number in range(len(names_by_arguments))))
    for number, (arguments, names) in enumerate(names_by_arguments.items()):
        lines.append(rf'tool{number}: NAME{number} /, ?/ "\"arguments\"" /: ?/ arguments{number}')
        lines.append(f"NAME{number}: {' | '.join(names)}")
        lines.append(f"arguments{number}: {arguments}")
    grammar = "\n".join(lines)
    return _NO_FORCING + grammar if any(map(_may_be_long, _strings(grammar))) else grammar


def _literal(name: str) -> str:
    """Return the terminal for a name as a JSON string."""
    return json.dumps(json.dumps(name, ensure_ascii=False))


def _strings(grammar: str) -> Iterable[str]:
    return set(re.findall(r'"(?:[^"\\]++|\\.)*+"', grammar))


def _may_be_long(text: str) -> bool:
    """Return whether a literal or a regex may stand for a fixed text of over MAX_FORCED_CHARS."""
    length = len(text)
    for count in re.findall(r"\{\s*0*(\d{1,9})", text):
        length = min(length * max(int(count), 1), MAX_FORCED_CHARS + 1)
    return length > MAX_FORCED_CHARS


def matcher(vocabulary: Any, grammar: str) -> Any:
    """Compile a grammar and compute its first mask, which is the slowest. A failure is left in the matcher."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        max_items_in_row=5000,  # each tool is an item where a call names it
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=200_000,  # about 15 ms for one mask
        step_max_items=50_000,  # about 3 ms
        verbose_errors=False,
    )
    compiled = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    if not compiled.is_error():
        compiled.compute_bitmask()
    return compiled


def cause(failed: Any) -> str:
    """Return why a matcher has failed, in one line."""
    error = failed.get_error()
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error.partition("\n")[0])
    if "coerce_one_of" in text:
        return "oneOf needs alternatives that exclude each other, by their types or a required constant; else use anyOf"
    if "grammar.symbols.len()" in text:
        return "it has more rules than one grammar can hold"
    if text.startswith("Unimplemented keys"):
        return "a grammar cannot enforce this keyword"
    if "regex parse error" in text and (detail := re.search(r"^error: (.*)", error, re.MULTILINE)):
        text = f"{text} {detail[1]}"
    return text.removesuffix("<non-verbose/>").strip()[:300]


def start_thread(work: Callable[[], None], stack_bytes: int) -> threading.Thread:
    """Start a thread with a large stack. llguidance recurses along `$ref`s, and a usual one ends at about 1,000."""
    thread = threading.Thread(target=work, name="kvboost-grammar")
    with _STACK_LOCK:
        usual = threading.stack_size(stack_bytes)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return thread
