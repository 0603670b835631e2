"""An answer as blocks of thinking, text and calls, which is how Anthropic's API and OpenAI's Responses give it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response
from starlette.types import Send

from kvboost_triton import GenerationResult, Piece
from kvboost_triton.results import Progress, TokenLogprob
from kvboost_triton.server import errors
from kvboost_triton.server.chat import ChatTurn
from kvboost_triton.server.errors import Json
from kvboost_triton.server.reading import Part, Thought
from kvboost_triton.server.service import Service
from kvboost_triton.server.streaming import EXACT_HEADER, Reply
from kvboost_triton.server.text_logprobs import TextLogprobs

Event = dict[str, Any]


@dataclass
class Block:
    kind: str  # "thinking", "text" or "call"
    index: int
    name: str = ""  # this and the id are a call's
    id: str = ""
    texts: list[str] = field(default_factory=list)  # for a call, its arguments
    logprobs: list[list[TokenLogprob]] = field(default_factory=list)  # for each of the texts
    is_cut: bool = False  # by the limit on the answer's length

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockReply(Reply):
    """A subclass says which events each step of an answer makes, and what the whole of it is."""

    def __init__(self, service: Service, turn: ChatTurn, model: str | None, stream: bool) -> None:
        super().__init__(service, [(turn.messages, turn.options)], stream)
        self._turn = turn
        self._text_logprobs = None if turn.options["logprobs"] is None else TextLogprobs()
        self.model = model or service.settings.name
        self.max_new_tokens: int = turn.options["max_new_tokens"]
        self.blocks: list[Block] = []
        self.thought_tokens = 0
        self.exact = True  # known from the first token on, and no event is made before that

    @property
    def progress(self) -> Progress:
        return self._generations[0].progress

    def whole(self, result: GenerationResult | None) -> dict[str, Any]:
        """Without a result, the answer before it has begun."""
        raise NotImplementedError

    def events(self, step: str, block: Block | None, result: GenerationResult | None = None) -> Iterator[Event]:
        """`step` is "start" or "stop", of a block or with none of the answer; or a block's "delta", its last text."""
        raise NotImplementedError

    def _add(self, part: Part) -> Iterator[Event]:
        if isinstance(part, dict):
            block = Block("call", len(self.blocks), part["function"]["name"], part["id"])
            text = part["function"]["arguments"]
        else:
            block = Block("thinking" if isinstance(part, Thought) else "text", len(self.blocks))
            text = part.text if isinstance(part, Thought) else part
        if not self.blocks or block.kind == "call" or block.kind != self.blocks[-1].kind:
            yield from self.events("stop", self.blocks[-1]) if self.blocks else ()
            self.blocks.append(block)
            yield from self.events("start", block)
        self.blocks[-1].texts.append(text)
        scores = self._text_logprobs.take(text) if self._text_logprobs and block.kind == "text" else []
        self.blocks[-1].logprobs.append(scores)
        yield from self.events("delta", self.blocks[-1])

    async def answer(self, send: Send) -> Response | None:
        reader = None
        count = 0
        async for _, event in self._events():
            count += 1 if isinstance(event, Piece) and event.token is not None else 0
            self.exact = event.exact
            if self._text_logprobs and isinstance(event, Piece):
                self._text_logprobs.add(event)
            events = [] if reader else list(self.events("start", None))
            reader = reader or self._turn.reader(self.progress)
            for part in reader.read(event if isinstance(event, Piece) else None):
                events += self._add(part)
                if isinstance(part, Thought):
                    self.thought_tokens = count
            if isinstance(event, GenerationResult):
                if self.blocks and self.blocks[-1].kind != "call":  # a call comes only when it is whole
                    self.blocks[-1].is_cut = event.finish_reason == "length"
                events += [
                    *(self.events("stop", self.blocks[-1]) if self.blocks else ()),
                    *self.events("stop", None, event),
                ]
                if not self._stream:
                    return Json(self.whole(event), headers={EXACT_HEADER: str(event.exact).lower()})
            for one in events if self._stream else ():
                await self._start_stream(send, event.exact)
                last = isinstance(event, GenerationResult) and one is events[-1]
                await self._send_event(send, errors.encode(one), last, one["type"])
        return None
