"""Compiles a request's JSON schemas or regex into a `Constraint` for structured output, with llguidance.

A compilation cannot be interrupted or moved between processes. So a helper process, which can be killed, writes and
tries each grammar first, and this process compiles only those that stayed within the limits there.
"""

from __future__ import annotations

import copy
import hashlib
import json
import pickle
import re
import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from kvboost_triton.options import RequestOptions
from kvboost_triton.text import grammar_helper, lark, schema_forms
from kvboost_triton.text.constraint import CompiledGuide, Constraint, DraftForm, MaskBudget, Matchers, bits
from kvboost_triton.text.grammar_process import Cancellation, write_grammars
from kvboost_triton.text.layouts import AnswerLayout, GrammarText, JsonValue
from kvboost_triton.text.reasoning import Marks

__all__ = ["Compiler", "Constraint", "Guide", "bits"]

STACK_BYTES = 2 * grammar_helper.STACK_BYTES  # so that what compiled there cannot overflow here
MAX_REMEMBERED_CHARS = 16 << 20
MAX_REMEMBERED_REQUESTS = 256
AFTER_THINKING = r"[ \n]{1,2}"
_NO_END = "<|no end of text|>"


class Guide:
    """Describes the grammars for one request's answers. It is cheap to build, and is compiled once, at its first use.

    `answer` is for all that follows the thinking. Each of `calls` is a pattern, with layouts by the text of its group
    `name`, or under "" if it has none. Such a layout applies from where the text matches, until it is complete.
    None applies while the model thinks, but for the `calls` of gpt-oss. With a `draft_form`, a model may end its turn
    in open thinking, right after calls that `answer` allows.
    """

    def __init__(
        self,
        answer: AnswerLayout | None = None,
        calls: Sequence[tuple[str, Mapping[str, AnswerLayout]]] = (),
        draft_form: DraftForm | None = None,
    ) -> None:
        self.answer = answer
        self.calls = calls
        self.draft_form = draft_form
        self.cancellation = Cancellation()
        self.lock = threading.Lock()
        self.compiled: dict[tuple[Compiler, str], CompiledGuide] = {}  # by what may stand before the answer, too

    def cancel(self) -> None:
        """Make a compilation that is under way, or yet to come, raise `CancelledError`. It is safe from any thread."""
        self.cancellation.cancel()


class Compiler:
    """Makes constraints for one tokenizer. It is safe from any thread, and holds the GIL only briefly."""

    def __init__(self, tokenizer: Any, size: int, marks: Marks | None) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._marks = marks
        self._lock = threading.Lock()
        self._vocabulary: Any = None
        self._written: OrderedDict[bytes, list[GrammarText]] = OrderedDict()
        self._written_chars = 0

    def prepare(self) -> Any:
        """Index the vocabulary, which takes about a second, once."""
        from llguidance import LLTokenizer

        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError("a schema or a regex needs a tokenizer from the tokenizers library")
        with self._lock:
            if self._vocabulary is None:
                backend = copy.copy(self._tokenizer.backend_tokenizer)
                backend.no_padding()
                backend.no_truncation()
                backend.add_special_tokens([_NO_END])  # llguidance needs an EOS token, and each request has its own
                end = backend.token_to_id(_NO_END)
                self._vocabulary = LLTokenizer(backend.to_str(), n_vocab=max(self._size, end + 1), eos_token=end)
        return self._vocabulary

    def compile(self, options: RequestOptions, ends: Collection[int], ending: str | None, is_open: bool) -> Constraint:
        """Return the constraint for one answer. `ending` is the start of the assistant's turn in the prompt."""
        guide = _guide_of(options)
        if guide.answer and options.continue_final_message:
            raise ValueError("a schema or a regex is for a whole answer, so continue_final_message cannot go with it")
        marks = self._marks if ending is not None else None
        before = AFTER_THINKING if marks else ""
        with guide.lock:
            if (self, before) not in guide.compiled:
                guide.compiled[self, before] = self._compile(guide, before, options)
        opener = None
        if marks and not is_open and marks.close not in (ending or ""):
            tokens = self._tokenizer.encode(marks.open, add_special_tokens=False)
            opener = tokens[0] if len(tokens) == 1 else None
        return Constraint(guide.compiled[self, before], self._size, ends, marks, is_open, opener)

    def _compile(self, guide: Guide, before: str, options: RequestOptions) -> CompiledGuide:
        vocabulary = self.prepare()
        of_calls = [layout for _, by_name in guide.calls for layout in by_name.values()]
        layouts = {id(layout): layout for layout in [guide.answer, *of_calls] if layout}
        grammars = self._grammars(_as_text(layouts.values(), before), options, guide.cancellation)
        matchers = dict(zip(layouts, _matchers(vocabulary, grammars, guide.cancellation), strict=True))
        calls = [
            (re.compile(pattern), {name: matchers[id(layout)] for name, layout in by_name.items()})
            for pattern, by_name in guide.calls
        ]
        answer = matchers.get(id(guide.answer))
        return CompiledGuide(
            vocabulary, answer, calls, MaskBudget(self._size), MaskBudget(self._size), guide.draft_form
        )

    def _grammars(
        self, layouts: list[AnswerLayout], options: RequestOptions, cancellation: Cancellation
    ) -> list[GrammarText]:
        """Return the helper's grammars for these layouts, and remember them: an agent repeats its tools in each turn.

        Like cached KV, they are kept apart by salt and user, so that a quick answer tells nothing of others' schemas.
        """
        key = hashlib.blake2b(pickle.dumps((options.cache_salt, options.user, layouts))).digest()
        with self._lock:
            if key in self._written:
                self._written.move_to_end(key)
                return self._written[key]
        grammars = write_grammars(layouts, cancellation)
        with self._lock:
            self._written_chars += _length(grammars) - _length(self._written.get(key, []))
            self._written[key] = grammars
            while len(self._written) > MAX_REMEMBERED_REQUESTS or self._written_chars > MAX_REMEMBERED_CHARS:
                self._written_chars -= _length(self._written.popitem(last=False)[1])
        return grammars


def _length(grammars: Sequence[GrammarText]) -> int:
    return sum(len(text or "") for grammar in grammars for text in grammar)


def _guide_of(options: RequestOptions) -> Guide:
    if options.json_schema is not None and options.regex is not None:
        raise ValueError("give json_schema or regex, not both")
    if isinstance(options.json_schema, Guide):
        return options.json_schema
    if options.regex is not None:
        return Guide(AnswerLayout(regex=options.regex))
    return Guide(AnswerLayout(JsonValue(options.json_schema)))


def _as_text(layouts: Collection[AnswerLayout], before: str) -> list[AnswerLayout]:
    """Return the layouts as the helper takes them, with each schema as its text."""
    values = {id(value): value for layout in layouts for value in [layout.value, *layout.tools] if value}
    texts = {key: value._replace(schema=_schema_text(value)) for key, value in values.items()}
    return [
        layout._replace(
            value=texts.get(id(layout.value)),
            tools=[texts[id(tool)] for tool in layout.tools],
            before=before if layout.before is None else layout.before,
        )
        for layout in layouts
    ]


def _schema_text(value: JsonValue) -> str | None:
    if value.schema is None:
        return None
    try:
        schema = schema_forms.unwrapped(value.schema) if value.tool is None else value.schema
        return json.dumps({**schema}, allow_nan=not value.strict)
    except (TypeError, ValueError, RecursionError) as error:
        if not value.strict:
            return None
        subject = "a JSON schema" if value.tool is None else f"the schema of the tool {value.tool!r}"
        raise ValueError(f"{subject} must be an object: a dict, its text, or a pydantic model ({error})") from None


def _matchers(vocabulary: Any, grammars: Sequence[GrammarText], cancellation: Cancellation) -> list[Matchers]:
    """Compile grammars that the helper has tried. After a cancellation, the thread ends with its current grammar."""
    outcome: Future[list[Matchers]] = Future()
    is_over = threading.Event()

    def work() -> None:
        try:
            outcome.set_result(_compile_all(vocabulary, grammars, cancellation))
        except BaseException as error:
            outcome.set_exception(error)
        is_over.set()

    with cancellation.calling(is_over.set):
        lark.start_thread(work, STACK_BYTES)
        is_over.wait()
    return outcome.result()


def _compile_all(vocabulary: Any, grammars: Sequence[GrammarText], cancellation: Cancellation) -> list[Matchers]:
    by_text: dict[str, Any] = {}
    compiled = []
    for grammar in grammars:
        texts = [text for text in grammar if text]
        for text in texts:
            cancellation.check()
            if text not in by_text:
                by_text[text] = lark.matcher(vocabulary, text)
        # The helper has only bytes for tokens, and a real vocabulary can take a mask past llguidance's limits.
        usable = [by_text[text] for text in texts if not by_text[text].is_error()]
        if not usable:
            raise ValueError(f"the schema or regex cannot be used: {lark.cause(by_text[texts[-1]])}. Simplify it")
        compiled.append(Matchers(*usable))
    return compiled
