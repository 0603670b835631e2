"""Constrained answers, on llguidance: which tokens may come next."""

from __future__ import annotations

import copy
import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from kvboost_triton.batch import Ints
from kvboost_triton.options import RequestOptions
from kvboost_triton.results import GrammarFailed
from kvboost_triton.text import unions
from kvboost_triton.text.thinking import HARMONY, Marks

MAX_CHARS = 256 << 10  # in a request's schemas together
TAIL = 256  # characters in which a pattern is looked for
STACK_BYTES = 1 << 30  # llguidance recurses along $refs, and a usual stack ends at about 1,000 of them
AFTER_THINKING = r"[ \n]{1,2}"
_NO_END = "<|no end of text|>"
_STACK_LOCK = threading.Lock()
_SCHEMA_KEYWORDS = frozenset(["$ref", "allOf", "anyOf", "const", "enum", "items", "oneOf", "properties"])
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Guide(NamedTuple):
    """Grammars for the parts of an answer. None applies while the model thinks, but for the `calls` of gpt-oss."""

    answer: str | None = None  # for all that follows the thinking
    calls: Sequence[tuple[str, str]] = ()  # each applies from where the text matches its pattern, until it is complete


def _unwrapped(given: Any) -> Any:
    """Return the schema that a text, a pydantic model or one of OpenAI's response formats stands for.

    JSON Schema ignores keywords that it does not know, so a wrapper that was taken for a schema would allow anything.
    """
    if hasattr(given, "model_json_schema"):
        return given.model_json_schema()
    match json.loads(given) if isinstance(given, str) else given:
        case {"type": "json_object", **others}:
            return _unwrapped(others.get("schema", {"type": "object"}))
        case {"json_schema": inner} | {"schema": inner} as outer if _is_wrapper(outer):
            return _unwrapped(inner)
        case {"type": "json_schema"}:
            raise ValueError("this response format holds no schema")
        case {"name": str()} as outer if outer.keys() <= {"name", "description", "strict"}:
            raise ValueError("this response format has a name and no schema")
        case schema:
            return schema


def _is_wrapper(outer: Mapping[str, Any]) -> bool:
    return outer.get("type", "json_schema") == "json_schema" and _SCHEMA_KEYWORDS.isdisjoint(outer)


def json_grammar(schema: Any, before: str = "", more: bool = False, lenient: bool = False) -> str:
    """Lark for one value, or `more`, each on a line, after an optional pattern.

    `lenient` skips unknown keywords, and reads a `oneOf` whose alternatives overlap as `anyOf`.
    """
    try:
        schema = json.loads(json.dumps(_unwrapped(schema)))  # a copy, since the caller's must not change
        unions.rewrite(schema)
        text = json.dumps({**schema, "x-guidance": {**_STYLE, "lenient": lenient}}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a JSON schema must be an object: a dict, its text, or a pydantic model ({error})") from None
    start, others = f"/{before}/? " if before else "", ' ("\\n" value)*' if more else ""
    return f"start: {start}value{others}\nvalue: %json {text}"


def bits(tokens: Collection[int], size: int) -> Ints:
    """A mask in which these tokens are set."""
    flags = np.zeros(-(-size // 32) * 32, np.bool_)
    flags[[token for token in tokens if token < size]] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


class Compiler:
    """Makes constraints for one tokenizer. It is safe from any thread, and holds Python's lock only briefly."""

    def __init__(self, tokenizer: Any, size: int, marks: Marks | None) -> None:
        self._tokenizer, self._size, self._marks, self._lock = tokenizer, size, marks, threading.Lock()
        self._vocabulary: Any = None

    def prepare(self) -> Any:
        """Index the vocabulary, which takes about a second, once."""
        from llguidance import LLTokenizer

        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError("a schema or a regex needs a tokenizer from the tokenizers library")
        with self._lock:
            if self._vocabulary is None:
                backend = copy.copy(self._tokenizer.backend_tokenizer)
                backend.no_padding(), backend.no_truncation()
                backend.add_special_tokens([_NO_END])  # it wants an end of text, and each request has its own
                end = backend.token_to_id(_NO_END)
                self._vocabulary = LLTokenizer(backend.to_str(), n_vocab=max(self._size, end + 1), eos_token=end)
        return self._vocabulary

    def _matcher(self, grammar: str) -> Any:
        from llguidance import LLMatcher

        vocabulary = self.prepare()
        with ThreadPoolExecutor(1) as thread:
            with _STACK_LOCK:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    made = thread.submit(LLMatcher, vocabulary, grammar, log_level=0)
                finally:
                    threading.stack_size(usual)
            return made.result()

    def compile(self, options: RequestOptions, ends: Collection[int], ending: str | None, is_open: bool) -> Constraint:
        """`ending` is what the prompt has of the assistant's turn, if it is a chat."""
        from llguidance import LLMatcher

        json_schema, regex, marks = options.json_schema, options.regex, self._marks if ending is not None else None
        if json_schema is not None and regex is not None:
            raise ValueError("give json_schema or regex, not both")
        guide = json_schema if isinstance(json_schema, Guide) else None
        before = AFTER_THINKING if marks else ""
        guide = guide or Guide(
            json_grammar(json_schema, before) if regex is None else LLMatcher.grammar_from_regex(regex)
        )
        if guide.answer and options.continue_final_message:
            raise ValueError("a schema or a regex is for a whole answer, so continue_final_message cannot go with it")
        grammars = {pattern: grammar for pattern, grammar in [("", guide.answer), *guide.calls] if grammar}
        if (length := sum(map(len, grammars.values()))) > MAX_CHARS:
            raise ValueError(
                f"the {'regex' if regex else 'schema'} has {length} characters, over the limit of {MAX_CHARS}"
            )
        matchers = {pattern: self._matcher(grammar) for pattern, grammar in grammars.items()}
        for matcher in matchers.values():
            matcher.compute_bitmask()  # the first is the dearest
            if matcher.is_error():
                raise ValueError(f"the {'regex' if regex else 'schema'} cannot be used: {_cause(matcher)}")
        opener = None
        if marks and not is_open and marks.close not in (ending or ""):
            opener = self._tokenizer.encode(marks.open, add_special_tokens=False)
        return Constraint(
            self.prepare(),
            self._size,
            matchers,
            ends,
            marks,
            is_open,
            opener[0] if opener and len(opener) == 1 else None,
        )


def _cause(matcher: Any) -> str:
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", matcher.get_error().partition("\n")[0])
    if "coerce_one_of" in cause:
        return "oneOf needs alternatives that exclude each other, by their types or a required constant; else use anyOf"
    return cause[:300]


class _State(NamedTuple):
    matcher: Any = None  # the one that applies now
    thinking: bool = False
    tail: str = ""
    opener: int | None = None  # the token with which the model may yet begin to think
    is_owed: bool = False  # the answer may not end, since no grammar has been completed


class Constraint:
    """One answer's way through its grammars."""

    def __init__(
        self,
        vocabulary: Any,
        size: int,
        matchers: Mapping[str, Any],
        ends: Collection[int],
        marks: Marks | None,
        is_open: bool,
        opener: int | None,
    ) -> None:
        self._vocabulary, self._size, self._marks, self._answer = vocabulary, size, marks, matchers.get("")
        self._calls = [(re.compile(pattern), matcher) for pattern, matcher in matchers.items() if pattern]
        self._ends, self._all = bits(ends, size), ~bits([vocabulary.eos_token], size)
        self._state = _State(None if is_open else self._answer, is_open, "", opener, self._answer is not None)

    @property
    def is_complete(self) -> bool:
        return self._state.matcher is self._answer is not None and self._answer.stop_reason() == "NoExtension"

    def advance(self, token: int) -> None:
        self._state = self._after(self._state, token) or self._state

    def mask(self, drafted: Sequence[int] = ()) -> Ints | None:
        """The tokens that may follow these; None for all. Raises `GrammarFailed`."""
        state = (
            self._state._replace(matcher=self._state.matcher.deep_copy())
            if drafted and self._state.matcher
            else self._state
        )
        for token in drafted:
            if not (after := self._after(state, token, is_trial=True)):
                return None  # the draft will be rejected before this row
            state = after
        if not state.matcher:
            return self._all & ~self._ends if state.is_owed else None
        allowed = np.frombuffer(state.matcher.compute_bitmask(), np.int32)[: len(self._all)] & self._all & ~self._ends
        if state.matcher.is_error():
            raise GrammarFailed(f"the answer's grammar has failed: {_cause(state.matcher)}")
        if state.opener is not None:
            allowed |= bits([state.opener], self._size)
        if state.matcher.is_accepting():
            return allowed | self._ends if (allowed | self._ends).any() else None
        if not allowed.any():
            raise GrammarFailed("the answer's grammar allows only tokens that are among stop_token_ids")
        return allowed

    def _after(self, state: _State, token: int, is_trial: bool = False) -> _State | None:
        """None if the token is not allowed."""
        if token == state.opener:
            return _State(thinking=True, is_owed=state.is_owed)
        if state.matcher:
            if state.matcher.is_stopped() or not state.matcher.try_consume_tokens([token]):
                return None
            is_call_over = state.matcher.is_stopped() and state.tail != ""
            return _State() if is_call_over else state._replace(opener=None)
        tail = (state.tail + self._vocabulary.decode_str([token]))[-TAIL:]
        if state.thinking and self._marks and re.search(self._marks.answer_start, tail):
            return _State(
                self._answer.deep_copy() if is_trial and self._answer else self._answer, is_owed=state.is_owed
            )
        for pattern, matcher in self._calls if not state.thinking or self._marks is HARMONY else ():
            if pattern.search(tail):
                return _State(matcher.deep_copy(), tail=tail)  # a tail tells a call from the answer
        return state._replace(tail=tail, opener=None)
