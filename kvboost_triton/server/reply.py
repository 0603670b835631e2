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
from kvboost_triton.results import PromptTooLong
from kvboost_triton.server import errors, formats
from kvboost_triton.server.errors import ApiError, Json
from kvboost_triton.server.formats import TextChoice
from kvboost_triton.server.schema import Generating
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

    def __init__(self, service: Service, submissions: list[tuple[Any, dict[str, Any]]]) -> None:
        super().__init__()
        self._service, self._submissions = service, submissions
        self._generations: list[Generation] = []
        self._over, self._streaming = threading.Event(), False
        self._queued = 0

    async def answer(self, send: Send) -> Response | None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._watched(self.answer(send), receive)
        except Exception as failure:
            error = errors.from_engine(failure, self._service.engine.alive)
            response = None if self._streaming else error.response()
            if self._streaming:
                await self._send_event(send, errors.encode(error.body), last=True)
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
        self._service.in_flight -= (count := min(count, self._queued))
        self._queued -= count

    def _submit(self) -> None:
        """Submit every choice. This runs in a thread, since it tokenises, and the request may end meanwhile."""
        for prompt, options in self._submissions:
            try:
                self._generations.append(generation := self._service.engine.submit(prompt, **options))
            except PromptTooLong as error:
                raise ApiError(400, str(error), code="context_length_exceeded") from None
            except ValueError as error:
                raise ApiError(400, str(error)) from None
            if self._over.is_set():
                return generation.cancel()

    async def _events(self) -> AsyncIterator[Update]:
        """Yields each generation's pieces and then its result, with its number."""
        self._service.admit(len(self._submissions))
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
                raise event
            if isinstance(event, GenerationResult):
                if event.finish_reason == "cancelled":
                    raise ApiError(503, "the server is shutting down", code="engine_stopped")
                unfinished -= 1
            yield number, event

    async def _send_event(self, send: Send, data: bytes, last: bool = False) -> None:
        await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": not last})


class Warming(Reply):
    async def answer(self, send: Send) -> Response:
        (result,) = [event async for _, event in self._events() if isinstance(event, GenerationResult)]
        return Json({"status": "warmed", "tokens": result.prompt_tokens, "cached_tokens": result.cached_tokens})


class Answering(Reply):
    def __init__(
        self,
        service: Service,
        body: Generating,
        prompts: list[Any],
        options: dict[str, Any],
        choice: Callable[[int], TextChoice],
    ) -> None:
        seeds = [None if body.seed is None else body.seed + number for number in range(body.n)]
        super().__init__(service, [(prompt, {**options, "seed": seed}) for prompt in prompts for seed in seeds])
        self._request, self._choice, self._results = body, choice, dict[int, GenerationResult]()

    async def answer(self, send: Send) -> Response | None:
        body, begun, unsent = self._request, set[int](), list[formats.ChoiceJson]()
        choices = list(map(self._choice, range(min(len(self._submissions), self._service.settings.capacity))))
        head: dict[str, Any] = {
            "id": f"{choices[0].PREFIX}-{uuid.uuid4().hex}",
            "object": choices[0].CHUNK if body.stream else choices[0].WHOLE,
            "created": int(time.time()),
            "model": body.model or self._service.settings.name,
        }
        counted = bool(body.stream_options and body.stream_options.include_usage)
        async for number, event in self._events():
            begun.add(number)
            head["exact"] = head.get("exact", True) and event.exact
            if isinstance(event, GenerationResult):
                self._results[number] = event
                self._service.metrics.finished(event)
            for chunk in choices[number].add(event):
                (unsent.append if body.stream else choices[number].keep)(chunk)
            if unsent and len(begun) == len(choices):  # the header has to wait for every choice's first token
                await self._start_stream(send, head["exact"])
                for chunk in unsent:
                    await self._send_event(
                        send, errors.encode({**head, "choices": [chunk]} | ({"usage": None} if counted else {}))
                    )
                unsent = []
        usage = formats.usage([self._results[number] for number in range(len(choices))], body.n)
        if not body.stream:
            headers = {EXACT_HEADER: str(head["exact"]).lower()}
            pieces = _whole_answer({**head, "usage": usage}, choices)
            if not choices[0].scored:
                return Response(b"".join(pieces), headers=headers, media_type=Json.media_type)
            return StreamingResponse(pieces, headers=headers, media_type=Json.media_type)  # it may be very large
        if counted:
            await self._send_event(send, errors.encode({**head, "choices": [], "usage": usage}))
        await self._send_event(send, b"[DONE]", last=True)
        return None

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
