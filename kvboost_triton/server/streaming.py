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
from kvboost_triton.server import errors, openai_chat
from kvboost_triton.server.errors import ApiError, Json
from kvboost_triton.server.openai_chat import ChatChoice, TextChoice
from kvboost_triton.server.openai_schema import MAX_PROMPT_LOGPROBS, Chat, Generating, StreamOptions
from kvboost_triton.server.service import Service
from kvboost_triton.text.grammar import Guide

EXACT_HEADER = "x-kvboost-exact"
TURN_SECONDS = 0.005
ECHO_PAUSE_SECONDS = 0.002  # in which the scheduler has Python's lock to itself, while a prompt is echoed many times
PING_SECONDS = 4.0  # of silence in a stream. A ping is due every 5, and the event loop may be late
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
    PING = b": ping\n\n"  # a comment, since OpenAI's types have no event for it

    def __init__(self, service: Service, submissions: list[tuple[Any, dict[str, Any]]], stream: bool = False) -> None:
        super().__init__()
        self._service = service
        self._submissions = submissions
        self._guide: Guide | None = submissions[0][1].get("json_schema")  # which all choices share
        self._generations: list[Generation] = []
        self._over = threading.Event()
        self._streaming = False
        self._stream = stream  # whether one was asked for; `_streaming` says whether it has begun
        self._sending = asyncio.Lock()  # the answer and the pings come from two tasks
        self._last_sent_at = time.monotonic()
        self._has_ended = False
        self._queued = 0
        self._tenant: str | None = None

    async def answer(self, send: Send) -> Response | None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._tenant = scope["tenant"]
        try:
            response = await self._watched(self._answer_with_pings(send), receive)
        except Exception as failure:
            error = errors.from_engine(failure, self._service.engine.alive)
            response = None if self._streaming else error.response(scope["path"])
            if self._streaming:
                await self._send_error(send, error)
        if response:
            await response(scope, receive, send)

    async def _answer_with_pings(self, send: Send) -> Response | None:
        if not self._stream:
            return await self.answer(send)
        pinging = asyncio.create_task(self._keep_alive(send))
        try:
            return await self.answer(send)
        finally:
            pinging.cancel()

    async def _keep_alive(self, send: Send) -> None:
        """Send a ping whenever the stream has been silent for long, so that no client or proxy gives it up.

        The first ping may begin the stream. Until then, an error still has its own HTTP status.
        """
        while not (self._has_ended or self._over.is_set()):
            if (wait := self._last_sent_at + PING_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self._start_stream(send, exact=None)
                await self._send_body(send, self.PING)

    async def _watched(self, work: Awaitable[Response | None], receive: Receive) -> Response | None:
        answering, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())  # the body has been read
        limit = self._service.settings.timeout
        try:
            done, _ = await asyncio.wait([answering, leaving], timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
            self._over.set()
            if self._guide:
                self._guide.cancel()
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
                self._generations.append(
                    generation := self._service.engine.submit(prompt, tenant=self._tenant, **options)
                )
            if self._over.is_set():
                return generation.cancel()
            self._check_submitted()

    def _check_submitted(self) -> None:
        """Refuse the request for what has been learnt from tokenising its prompts so far."""

    async def _events(self) -> AsyncIterator[Update]:
        """Yields each generation's pieces and then its result, with its number."""
        self._service.admit(self._tenant, len(self._submissions))
        self._queued = len(self._submissions)
        await self._service.in_thread(self._tenant, self._submit, compiles=self._guide is not None)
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
        unfinished = len(self._generations)
        last_pause = time.monotonic()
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
        await self._send_body(send, body, last)

    async def _send_body(self, send: Send, body: bytes, last: bool = False) -> None:
        async with self._sending:
            if not self._has_ended:
                await send({"type": "http.response.body", "body": body, "more_body": not last})
                self._has_ended = last
                self._last_sent_at = time.monotonic()

    async def _send_error(self, send: Send, error: ApiError) -> None:
        await self._send_event(send, errors.encode(error.body), last=True)

    async def _start_stream(self, send: Send, exact: bool | None) -> None:
        """Send the headers, once. They say nothing of exactness if that is not yet known."""
        async with self._sending:
            if self._streaming:
                return
            headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
            if exact is not None:
                headers[EXACT_HEADER] = str(exact).lower()
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            self._streaming = True


class Warming(Reply):
    COUNTS_IN_METRICS = False

    async def answer(self, send: Send) -> Response:
        (result,) = [event async for _, event in self._events() if isinstance(event, GenerationResult)]
        return Json({"status": "warmed", "tokens": result.prompt_tokens, "cached_tokens": result.cached_tokens})


class CompletionResponse(Reply):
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
        each_choice = [{**options, "seed": seed} for seed in seeds]
        for later in each_choice[1:]:  # they echo the scores of their prompt's first choice
            later.pop("prompt_logprobs", None)
        super().__init__(service, [(prompt, own) for prompt in prompts for own in each_choice], body.stream)
        self._request = body
        self._choice = choice
        self._choices = dict[int, TextChoice]()
        self._score_depth: int | None = options.get("prompt_logprobs")

    def _check_submitted(self) -> None:
        if self._score_depth is None:
            return
        choices = self._request.n
        tokens = sum(len(generation.progress.prompt) for generation in self._generations[::choices])
        if (count := tokens * choices * (self._score_depth + 1)) > MAX_PROMPT_LOGPROBS:
            message = (
                f"echo with logprobs would return at least {count} log-probabilities of prompts, and the limit is "
                f"{MAX_PROMPT_LOGPROBS}: lower n or logprobs, or send fewer prompt tokens in one request"
            )
            raise ApiError(400, message, "logprobs", "too_many_items")

    def _first_choice(self, number: int) -> int:
        """Return the number of the first choice that has the same prompt."""
        return number - number % self._request.n

    async def _events_after_scoring(self) -> AsyncIterator[Update]:
        """Yield the events, but hold a choice's back until its prompt's first choice has scored the prompt."""
        scored: set[int] = set()
        held: dict[int, list[Update]] = {}
        async for number, event in self._events():
            first = self._first_choice(number)
            if number == first:
                scored.add(first)
            if first in scored:
                yield number, event
                for update in held.pop(first, ()):
                    yield update
                    await asyncio.sleep(0)
            else:
                held.setdefault(first, []).append((number, event))

    async def _chunks(self, number: int, event: Piece | GenerationResult) -> AsyncIterator[openai_chat.ChoiceJson]:
        if number not in self._choices:
            progress = self._generations[number].progress
            prompt = self._submissions[number][0]
            self._choices[number] = self._choice(number, progress)
            if getattr(self._request, "echo", False):
                text = (
                    prompt
                    if isinstance(prompt, str)
                    else await self._service.in_thread(self._tenant, self._service.decode, prompt)
                )
                scored = self._generations[self._first_choice(number)].progress
                for chunk in self._choices[number].echo(text, scored):
                    yield chunk
                    await asyncio.sleep(ECHO_PAUSE_SECONDS if self._request.n > 1 else 0)
        for chunk in self._choices[number].add(event):
            yield chunk

    def _usage(self, answered: int) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        return openai_chat.usage(
            [generation.progress for generation in self._generations[:: self._request.n]], answered
        )

    async def answer(self, send: Send) -> Response | None:
        body = self._request
        choices = self._choices
        unsent = list[openai_chat.ChoiceJson]()
        answered = 0
        kind = ChatChoice if isinstance(body, Chat) else TextChoice
        counting = body.stream_options or StreamOptions()
        head: dict[str, Any] = {
            "id": f"{kind.PREFIX}-{uuid.uuid4().hex}",
            "object": kind.CHUNK if body.stream else kind.WHOLE,
            "created": int(time.time()),
            "model": body.model or self._service.settings.name,
        }
        async for number, event in self._events() if self._score_depth is None else self._events_after_scoring():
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
