"""The routes."""

from __future__ import annotations

import asyncio
import functools
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from kvboost_triton.server import errors, schema, tools
from kvboost_triton.server.errors import ApiError, Json
from kvboost_triton.server.formats import ChatChoice, TextChoice
from kvboost_triton.server.gate import Gate
from kvboost_triton.server.reply import Answering, Warming
from kvboost_triton.server.service import Service, salt


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail).response(error.headers)
    assert isinstance(error, RequestValidationError)
    return errors.from_validation(error.errors()).response()


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="kvboost-triton", docs_url=None, redoc_url=None, default_response_class=Json)
    app.add_middleware(Gate, service=service)
    for kind in HTTPException, RequestValidationError:
        app.add_exception_handler(kind, _refuse)
    started, style = int(time.time()), tools.style_of(service.engine.tokenizer.chat_template)

    def addressed(body: schema.Addressed, request: Request) -> dict[str, Any]:
        return {**service.route(body.model), "cache_salt": salt(request.scope["tenant"], body.cache_salt)}

    def described(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "kvboost-triton"}

    async def current_stats() -> dict[str, float]:
        try:
            return await asyncio.to_thread(service.stats)
        except RuntimeError as error:
            raise errors.from_engine(error, service.engine.alive) from None

    @app.post("/v1/chat/completions")
    async def chat(body: schema.Chat, request: Request) -> Response:
        options = body.options() | addressed(body, request)
        names = [tool["function"]["name"] for tool in options["tools"] or ()]
        if names and not style:
            raise errors.unsupported(
                "tools", "this model's chat template has no tool calls in Hermes' or Llama 3's style"
            )

        def choice(index: int) -> ChatChoice:
            parser = style(names) if style and names else tools.Parser()
            return ChatChoice(
                index,
                service.spelling,
                body.logprobs,
                parser,
                None if body.parallel_tool_calls and parser.PARALLEL else 1,
            )

        return Answering(service, body, [schema.for_template(body.messages)], options, choice)

    @app.post("/v1/completions")
    async def completions(body: schema.Completion, request: Request) -> Response:
        choice = functools.partial(TextChoice, spelling=service.spelling, scored=body.logprobs is not None)
        return Answering(service, body, body.prompts(), body.options() | addressed(body, request), choice)

    @app.post("/v1/warm")
    async def warm(body: schema.Warm, request: Request) -> Response:
        if bool(body.text) == bool(body.messages):
            raise ApiError(400, "give either text or messages", "text")
        prompt = body.text or schema.for_template(body.messages or [])
        offered = [tool.model_dump(exclude_none=True) for tool in body.tools or ()]
        return Warming(service, [(prompt, {"max_new_tokens": 0, "tools": offered or None, **addressed(body, request)})])

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(described, service.models))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.route(name)
        return described(name)

    @app.get("/v1/stats")
    async def stats() -> Response:
        return Json(await current_stats())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(await current_stats()), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not service.engine.alive:
            raise ApiError(503, "the engine has stopped", code="engine_stopped")
        return {"status": "ok", "model": service.settings.name}

    return app
