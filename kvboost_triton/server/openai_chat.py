"""An answer's pieces as OpenAI's choices, whole or streamed."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kvboost_triton import GenerationResult, Piece
from kvboost_triton.results import Progress, TokenLogprob
from kvboost_triton.server.errors import encode
from kvboost_triton.server.reading import Reader, Thought
from kvboost_triton.server.spelling import LOWEST_LOGPROB, Spelling
from kvboost_triton.server.tool_choice import RestrictedReader
from kvboost_triton.tool_parsers import Call

Scores = list[tuple[int, TokenLogprob | None, int]]  # tokens, each with its log-probability and where its text begins

ChoiceJson = dict[str, Any]
PIECE_ITEMS = 256


class TextChoice:
    """One choice of a completion. `add` gives its chunks for a stream, and `whole` all of it."""

    PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, index: int, spelling: Spelling, scored: bool) -> None:
        self._index = index
        self._spelling = spelling
        self.scored = scored
        self._texts: list[str] = []
        self._logprob_lists: dict[str, list[bytes]] = {name: [] for name in self._logprobs([])}  # items, as JSON
        self._length = 0
        self._reason = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def echo(self, text: str, progress: Progress) -> Iterator[ChoiceJson]:
        """The prompt, ahead of the answer."""
        self._texts.append(text)
        yield self._choice(None, [], text=text)
        scores = zip(progress.prompt, progress.prompt_logprobs, strict=True) if self.scored else iter(())
        while some := list(itertools.islice(scores, 32)):
            yield self._choice(None, [self._placed(*pair) for pair in some], text="")

    def _placed(self, token: int, logprob: TokenLogprob | None) -> tuple[int, TokenLogprob | None, int]:
        offset = self._length
        self._length = self._length + len(self._utf8.decode(self._spelling.bytes_of(token)))
        return token, logprob, offset

    def add(self, event: Piece | GenerationResult) -> Iterator[ChoiceJson]:
        if isinstance(event, GenerationResult):
            self._reason = event.finish_reason
            yield self._choice(self._reason, [], text="")
        elif event.text or event.logprob:
            scores = [self._placed(event.logprob.token_id, event.logprob)] if event.logprob else []
            self._texts.append(event.text)
            yield self._choice(None, scores, text=event.text)

    def keep(self, chunk: ChoiceJson) -> None:
        """Put a chunk's logprobs by for `whole`. They are encoded now, since all at once they would take seconds."""
        for name, items in (chunk["logprobs"] or {}).items():
            self._logprob_lists[name] += map(encode, items)

    def whole(self) -> Iterator[bytes]:
        """Yields the choice as JSON, in pieces that are each quick to make."""
        rest = encode({"index": self._index, **self._content(), "finish_reason": self._reason})
        yield rest[:-1] + (b',"logprobs":{' if self.scored else b',"logprobs":null')
        for number, (name, items) in enumerate(self._logprob_lists.items() if self.scored else ()):
            yield b'%b"%b":[' % (b"," if number else b"", name.encode())
            for start in range(0, len(items), PIECE_ITEMS):
                yield (b"," if start else b"") + b",".join(items[start : start + PIECE_ITEMS])
            yield b"]"
        yield b"}}" if self.scored else b"}"

    def _content(self) -> dict[str, Any]:
        return {"text": "".join(self._texts)}

    def _choice(self, reason: str | None, scores: Scores, **content: Any) -> ChoiceJson:
        logprobs = self._logprobs(scores) if scores or (self.scored and reason) else None
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, scores: Scores) -> dict[str, Any]:
        def top(scored: TokenLogprob) -> dict[str, float]:
            ranked = sorted({**scored.top, scored.token_id: scored.logprob}.items(), key=lambda pair: -pair[1])
            found: dict[str, float] = {}
            for token, value in ranked:  # two tokens can be written alike
                found.setdefault(self._spelling.text_of(token), max(value, LOWEST_LOGPROB))
            return found

        return {
            "tokens": [self._spelling.text_of(token) for token, *_ in scores],
            "token_logprobs": [scored and max(scored.logprob, LOWEST_LOGPROB) for _, scored, _ in scores],
            "top_logprobs": [scored and top(scored) for _, scored, _ in scores],
            "text_offset": [offset for *_, offset in scores],
        }


class ChatChoice(TextChoice):
    PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, index: int, spelling: Spelling, scored: bool, reader: Reader | RestrictedReader) -> None:
        super().__init__(index, spelling, scored)
        self._reader = reader
        self._begun = False
        self._calls = list[Call]()
        self._thoughts = list[str]()

    def add(self, event: Piece | GenerationResult) -> Iterator[ChoiceJson]:
        if not self._begun:
            self._begun = True
            yield self._choice(None, [], delta={"role": "assistant", "content": ""})
        if isinstance(event, GenerationResult):
            yield from self._deltas(None, [])
            self._reason = "tool_calls" if self._calls and event.finish_reason == "stop" else event.finish_reason
            yield self._choice(self._reason, [], delta={})
        else:
            yield from self._deltas(event, [(event.logprob.token_id, event.logprob, 0)] if event.logprob else [])

    def _deltas(self, piece: Piece | None, scores: Scores) -> Iterator[ChoiceJson]:
        deltas: list[dict[str, Any]] = []
        for part in self._reader.read(piece):
            if isinstance(part, str):
                self._texts.append(part)
                deltas.append({"content": part})
            elif isinstance(part, Thought):
                self._thoughts.append(part.text)
                deltas.append({"reasoning_content": part.text})
            else:
                deltas.append({"tool_calls": [{"index": len(self._calls), **part}]})
                self._calls.append(part)
        for number, delta in enumerate(deltas or [{"content": ""}] * len(scores)):
            yield self._choice(None, [] if number else scores, delta=delta)

    def _content(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": "".join(self._texts)}
        if self._thoughts:
            message["reasoning_content"] = "".join(self._thoughts)
        if self._calls:
            message.update(content=message["content"] or None, tool_calls=self._calls)
        return {"message": message}

    def _logprobs(self, scores: Scores) -> dict[str, Any]:
        found = [scored for _, scored, _ in scores if scored]
        entry = self._spelling.entry
        content = [
            {**entry(scored.token_id, scored.logprob), "top_logprobs": [entry(*pair) for pair in scored.top.items()]}
            for scored in found
        ]
        return {"content": content}


def usage(prompts: Sequence[Progress], answers: int) -> dict[str, Any]:
    tokens = sum(len(progress.prompt) for progress in prompts)
    return {
        "prompt_tokens": tokens,
        "completion_tokens": answers,
        "total_tokens": tokens + answers,
        "prompt_tokens_details": {"cached_tokens": sum(progress.cached_tokens for progress in prompts)},
    }
