"""Runs a request's generations for as long as its client is there and its time lasts."""

from __future__ import annotations

import asyncio
import threading
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from kvboost_triton import Generation, GenerationResult, Piece
from kvboost_triton.results import GrammarFailed, Progress
from kvboost_triton.server import errors, formats
from kvboost_triton.server.errors import ApiError, Json
from kvboost_triton.server.formats import ChatChoice, TextChoice
from kvboost_triton.server.schema import Chat, Generating, StreamOptions
from kvboost_triton.server.service import Service

EXACT_HEADER = "x-kvboost-exact"
TURN_SECONDS = 0.005
Update = tuple[int, Piece | GenerationResult]


def _whole_answer(fields: dict[str, Any], choices: list[TextChoice]) -> Iterator[bytes]:
    yield errors.encode(fields)[:-1] + b',"choices":['
    for number, choice in enumerate(choices):
        if number:
            yield b","
        yield from choice.whole()
    yield b"]}"


class Reply(Response):
    """The part that every generating route shares. A subclass says what is sent."""

    COUNTS_IN_METRICS = True

    def __init__(self, service: Service, submissions: list[tuple[Any, dict[str, Any]]]) -> None:
        super().__init__()
        self._service, self._submissions = service, submissions
        self._generations: list[Generation] = []
        self._over, self._streaming = threading.Event(), False
        self._queued = 0
        self._tenant: str | None = None

    async def answer(self, send: Send) -> Response | None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._tenant = scope["tenant"]
        try:
            response = await self._watched(self.answer(send), receive)
        except Exception as failure:
            error = errors.from_engine(failure, self._service.engine.alive)
            response = None if self._streaming else error.response(scope["path"])
            if self._streaming:
                await self._send_error(send, error)
        if response:
            await response(scope, receive, send)

    async def _watched(self, work: Awaitable[Response | None], receive: Receive) -> Response | None:
        answering, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())  # the body has been read
        limit = self._service.settings.timeout
        try:
            done, _ = await asyncio.wait([answering, leaving], timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
            self._over.set()
            self._free_slots(self._queued)
            for generation in self._generations:
                generation.cancel()
        if not done:
            raise ApiError(504, f"the request took longer than the limit of {limit:g} seconds", code="timeout")
        return answering.result() if answering in done else None

    def _free_slots(self, count: int) -> None:
        count = min(count, self._queued)
        self._service.release(self._tenant, count)
        self._queued -= count

    def _submit(self) -> None:
        """Submit every choice. This runs in a thread, since it tokenises, and the request may end meanwhile."""
        for prompt, options in self._submissions:
            with errors.refusing():
                self._generations.append(generation := self._service.engine.submit(prompt, **options))
            if self._over.is_set():
                return generation.cancel()

    async def _events(self) -> AsyncIterator[Update]:
        """Yields each generation's pieces and then its result, with its number."""
        self._service.admit(self._tenant, len(self._submissions))
        self._queued = len(self._submissions)
        await asyncio.to_thread(self._submit)
        events: asyncio.Queue[tuple[int, Piece | GenerationResult | Exception]] = asyncio.Queue()

        async def follow(number: int, generation: Generation) -> None:
            try:
                async for piece in generation.pieces():
                    events.put_nowait((number, piece))
                events.put_nowait((number, generation.result()))
            except Exception as error:
                events.put_nowait((number, error))
            self._free_slots(1)  # now, since the client may be slow to read the rest

        # They end with their generations, which are cancelled when the request is over.
        self._followers = [asyncio.create_task(follow(*pair)) for pair in enumerate(self._generations)]
        unfinished, last_pause = len(self._generations), time.monotonic()
        while unfinished:
            if time.monotonic() - last_pause > TURN_SECONDS:  # a queue that is never empty gives nobody else a turn
                await asyncio.sleep(0)
                last_pause = time.monotonic()
            number, event = await events.get()
            if isinstance(event, Exception):
                raise ApiError(400, str(event)) if isinstance(event, GrammarFailed) else event
            if isinstance(event, GenerationResult):
                if event.finish_reason == "cancelled":
                    raise ApiError(503, "the server is shutting down", code="engine_stopped")
                unfinished -= 1
                self._service.usage[self._tenant].add(event)
                if self.COUNTS_IN_METRICS:
                    self._service.metrics.finished(event)
            yield number, event

    async def _send_event(self, send: Send, data: bytes, last: bool = False, name: str = "") -> None:
        body = (f"event: {name}\n".encode() if name else b"") + b"data: " + data + b"\n\n"
        await send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _send_error(self, send: Send, error: ApiError) -> None:
        await self._send_event(send, errors.encode(error.body), last=True)

    async def _start_stream(self, send: Send, exact: bool) -> None:
        if not self._streaming:
            self._streaming = True
            headers = {
                "content-type": "text/event-stream",
                "cache-control": "no-cache",
                "x-accel-buffering": "no",
                EXACT_HEADER: str(exact).lower(),
            }
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})


class Warming(Reply):
    COUNTS_IN_METRICS = False

    async def answer(self, send: Send) -> Response:
        (result,) = [event async for _, event in self._events() if isinstance(event, GenerationResult)]
        return Json({"status": "warmed", "tokens": result.prompt_tokens, "cached_tokens": result.cached_tokens})


class Answering(Reply):
    """An answer in the form of OpenAI's completions."""

    def __init__(
        self,
        service: Service,
        body: Generating,
        prompts: list[Any],
        options: dict[str, Any],
        choice: Callable[[int, Progress], TextChoice],
    ) -> None:
        seeds = [None if body.seed is None else body.seed + number for number in range(body.n)]
        super().__init__(service, [(prompt, {**options, "seed": seed}) for prompt in prompts for seed in seeds])
        self._request, self._choice, self._choices = body, choice, dict[int, TextChoice]()

    async def _chunks(self, number: int, event: Piece | GenerationResult) -> AsyncIterator[formats.ChoiceJson]:
        if number not in self._choices:
            progress, prompt = self._generations[number]._progress, self._submissions[number][0]
            self._choices[number] = self._choice(number, progress)
            if getattr(self._request, "echo", False):
                text = prompt if isinstance(prompt, str) else await asyncio.to_thread(self._service.decode, prompt)
                for chunk in self._choices[number].echo(text, progress):
                    yield chunk
                    await asyncio.sleep(0)
        for chunk in self._choices[number].add(event):
            yield chunk

    def _usage(self, answered: int) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        return formats.usage([generation._progress for generation in self._generations[:: self._request.n]], answered)

    async def answer(self, send: Send) -> Response | None:
        body, choices, unsent, answered = self._request, self._choices, list[formats.ChoiceJson](), 0
        kind, counting = ChatChoice if isinstance(body, Chat) else TextChoice, body.stream_options or StreamOptions()
        head: dict[str, Any] = {
            "id": f"{kind.PREFIX}-{uuid.uuid4().hex}",
            "object": kind.CHUNK if body.stream else kind.WHOLE,
            "created": int(time.time()),
            "model": body.model or self._service.settings.name,
        }
        async for number, event in self._events():
            head["exact"] = head.get("exact", True) and event.exact
            answered += 1 if isinstance(event, Piece) and event.token is not None else 0
            async for chunk in self._chunks(number, event):
                (unsent.append if body.stream else choices[number].keep)(chunk)
            if unsent and len(choices) == len(self._submissions):  # the header waits for each choice's first token
                await self._start_stream(send, head["exact"])
                so_far = {"usage": self._usage(answered) if counting.continuous_usage_stats else None}
                for chunk in unsent:
                    await self._send_event(
                        send, errors.encode({**head, "choices": [chunk]} | (so_far if counting.include_usage else {}))
                    )
                unsent = []
        if not body.stream:
            headers = {EXACT_HEADER: str(head["exact"]).lower()}
            pieces = _whole_answer(
                {**head, "usage": self._usage(answered)}, [choices[number] for number in sorted(choices)]
            )
            if not choices[0].scored:
                return Response(b"".join(pieces), headers=headers, media_type=Json.media_type)
            return StreamingResponse(pieces, headers=headers, media_type=Json.media_type)  # it may be very large
        if counting.include_usage:
            await self._send_event(send, errors.encode({**head, "choices": [], "usage": self._usage(answered)}))
        await self._send_event(send, b"[DONE]", last=True)
        return None
