"""An answer's pieces as OpenAI's choices, whole or streamed."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvboost_triton import GenerationResult, Piece
from kvboost_triton.server.errors import encode
from kvboost_triton.server.tools import Call, Parser

ChoiceJson = dict[str, Any]
PIECE_ITEMS = 256
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Spelling:
    """Each token's own bytes, which decoding it alone would not give: part of a character, or a leading space."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added = tokenizer, set(tokenizer.get_added_vocab())
        decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
        self._alphabet = (
            {char: byte for byte, char in bytes_to_unicode().items()} if "ByteLevel" in repr(decoder) else {}
        )
        self.bytes_of = functools.lru_cache(1 << 16)(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        name = (self._tokenizer.convert_ids_to_tokens(token) or "") if token < len(self._tokenizer) else ""
        if name in self._added:
            return name.encode()
        if self._alphabet:
            return b"".join(bytes([self._alphabet[char]]) if char in self._alphabet else char.encode() for char in name)
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", name)
        return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")

    def entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.text_of(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": [*self.bytes_of(token)]}


class TextChoice:
    """One choice of a completion. `add` gives its chunks for a stream, and `whole` all of it."""

    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, spelling: Spelling, scored: bool) -> None:
        self._index, self._spelling, self.scored = index, spelling, scored
        self._texts: list[str] = []
        self._logprob_lists: dict[str, list[bytes]] = {name: [] for name in self._logprobs([])}  # items, as JSON
        self._length, self._reason = 0, ""

    def add(self, event: Piece | GenerationResult) -> Iterator[ChoiceJson]:
        if isinstance(event, GenerationResult):
            self._reason = event.finish_reason
            yield self._choice(self._reason, [], text="")
        elif event.text or event.logprob:
            scores = [(event, self._length)] if event.logprob else []
            self._texts.append(event.text)
            self._length += len(self._spelling.text_of(event.logprob.token_id)) if event.logprob else 0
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

    def _choice(self, reason: str | None, scores: list[tuple[Piece, int]], **content: Any) -> ChoiceJson:
        logprobs = self._logprobs(scores) if scores or (self.scored and reason) else None
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, scores: list[tuple[Piece, int]]) -> dict[str, Any]:
        """The logprobs of some pieces, each of which comes with where its text begins."""
        found, text = [piece.logprob for piece, _ in scores if piece.logprob], self._spelling.text_of
        tops = [{**scored.top, scored.token_id: scored.logprob} for scored in found]
        return {
            "tokens": [text(scored.token_id) for scored in found],
            "token_logprobs": [max(scored.logprob, LOWEST_LOGPROB) for scored in found],
            "top_logprobs": [{text(token): max(value, LOWEST_LOGPROB) for token, value in top.items()} for top in tops],
            "text_offset": [offset for _, offset in scores],
        }


class ChatChoice(TextChoice):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, spelling: Spelling, scored: bool, parser: Parser, most_calls: int | None) -> None:
        super().__init__(index, spelling, scored)
        self._parser, self._most_calls, self._begun = parser, most_calls, False
        self._calls: list[Call] = []

    def add(self, event: Piece | GenerationResult) -> Iterator[ChoiceJson]:
        if not self._begun:
            self._begun = True
            yield self._choice(None, [], delta={"role": "assistant", "content": ""})
        if isinstance(event, GenerationResult):
            yield from self._deltas("", [], last=True)
            self._reason = "tool_calls" if self._calls and event.finish_reason == "stop" else event.finish_reason
            yield self._choice(self._reason, [], delta={})
        else:
            text = event.text
            if self._parser.MARKS and event.token is not None and not text:  # a special token has no text
                text = name if (name := self._spelling.text_of(event.token)) in self._parser.MARKS else ""
            yield from self._deltas(text, [(event, 0)] if event.logprob else [], last=False)

    def _deltas(self, text: str, scores: list[tuple[Piece, int]], last: bool) -> Iterator[ChoiceJson]:
        deltas: list[dict[str, Any]] = []
        for part in filter(None, self._parser.feed(text, last)):
            if isinstance(part, str):
                self._texts.append(part)
                deltas.append({"content": part})
            elif len(self._calls) != self._most_calls:
                deltas.append({"tool_calls": [{"index": len(self._calls), **part}]})
                self._calls.append(part)
        for number, delta in enumerate(deltas or [{"content": ""}] * len(scores)):
            yield self._choice(None, [] if number else scores, delta=delta)

    def _content(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": "".join(self._texts)}
        if self._calls:
            message.update(content=message["content"] or None, tool_calls=self._calls)
        return {"message": message}

    def _logprobs(self, scores: list[tuple[Piece, int]]) -> dict[str, Any]:
        found, entry = [piece.logprob for piece, _ in scores if piece.logprob], self._spelling.entry
        content = [
            {**entry(scored.token_id, scored.logprob), "top_logprobs": [entry(*pair) for pair in scored.top.items()]}
            for scored in found
        ]
        return {"content": content}


def usage(results: list[GenerationResult], n: int) -> dict[str, Any]:
    """Count an answer's tokens. A prompt counts once, however many choices it has."""
    prompts, answers = results[::n], sum(result.generated_tokens for result in results)
    tokens = sum(result.prompt_tokens for result in prompts)
    return {
        "prompt_tokens": tokens,
        "completion_tokens": answers,
        "total_tokens": tokens + answers,
        "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in prompts)},
    }
