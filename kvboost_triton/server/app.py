"""The routes."""

from __future__ import annotations

import asyncio
import dataclasses
import datetime
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from kvboost_triton.results import Progress
from kvboost_triton.server import anthropic, errors, openai_responses, openai_schema
from kvboost_triton.server.chat import Chats, ChatTurn
from kvboost_triton.server.errors import ApiError, Json
from kvboost_triton.server.middleware import RequestMiddleware
from kvboost_triton.server.openai_chat import ChatChoice, CompletionResponse, TextChoice
from kvboost_triton.server.service import Service, salt
from kvboost_triton.server.streaming import EXACT_HEADER, Warming
from kvboost_triton.server.toolset import format_guide

T = TypeVar("T")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail).response(request.url.path, error.headers)
    assert isinstance(error, RequestValidationError)
    return errors.from_validation(error.errors()).response(request.url.path)


def _as_chat(body: anthropic.CountTokensRequest | openai_responses.Responses) -> openai_schema.Chat:
    try:
        return openai_schema.Chat.model_validate(body.as_chat())
    except ValidationError as error:
        raise errors.from_validation([{**one, "loc": ("body", *one["loc"])} for one in error.errors()]) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the request cannot be made a chat: {error!s:.300}") from None


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="kvboost-triton", docs_url=None, redoc_url=None, default_response_class=Json)
    app.add_middleware(RequestMiddleware, service=service)
    if origins := service.settings.origins:  # outside the gate, since a browser's preflight has no key
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": [EXACT_HEADER]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **everything)  # type: ignore[arg-type]
    for kind in HTTPException, RequestValidationError:
        app.add_exception_handler(kind, _refuse)
    started = int(time.time())
    chats = Chats(service)
    engine = service.engine
    literal = {"literal_messages": service.settings.literal_messages}

    def addressed(body: openai_schema.BaseRequest, request: Request) -> dict[str, Any]:
        cache_salt = salt(request.scope["tenant"], body.cache_salt)
        return {**service.route(body.model), "cache_salt": cache_salt, "user": body.end_user()}

    def described(name: str) -> dict[str, Any]:
        """Describe a model with the fields of OpenAI's API and of Anthropic's, which share this route."""
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "kvboost-triton",
            "max_model_len": engine._limit,
            "type": "model",
            "display_name": name,
            "created_at": datetime.datetime.fromtimestamp(started, datetime.UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": engine._limit,
        }

    def check_alive() -> None:
        if not engine.alive:
            raise ApiError(503, "the engine has stopped", code="engine_stopped")

    async def current_stats() -> dict[str, float]:
        try:
            return await asyncio.to_thread(service.stats)
        except RuntimeError as error:
            raise errors.from_engine(error, service.engine.alive) from None

    async def off_the_loop(request: Request, work: Callable[..., T], *args: Any) -> T:
        with errors.refusing():
            return await service.in_thread(request.scope["tenant"], work, *args)

    async def translated(body: anthropic.CountTokensRequest | openai_responses.Responses, request: Request) -> ChatTurn:
        """Make a chat of another API's request. With many tools or messages, that is too slow for the event loop."""
        options = addressed(body, request)
        return await off_the_loop(request, lambda: chats.turn(_as_chat(body), options, separates=True))

    def templated(body: openai_schema.Warm | openai_schema.Tokenize) -> dict[str, Any]:
        offered = [tool.for_template() for tool in body.tools or ()]
        return {"tools": offered or None, "chat_template_kwargs": body.chat_template_kwargs, **literal}

    @app.post("/v1/chat/completions")
    async def chat(body: openai_schema.Chat, request: Request) -> Response:
        messages, options, reader = await off_the_loop(request, chats.turn, body, addressed(body, request))

        def choice(index: int, progress: Progress) -> ChatChoice:
            return ChatChoice(index, service.spelling, body.logprobs, reader(progress))

        return CompletionResponse(service, body, [messages], options, choice)

    @app.post("/v1/completions")
    async def completions(body: openai_schema.Completion, request: Request) -> Response:
        def choice(index: int, progress: Progress) -> TextChoice:
            return TextChoice(index, service.spelling, body.logprobs is not None)

        options = body.options() | addressed(body, request) | {"json_schema": format_guide(body.response_format)}
        return CompletionResponse(service, body, body.prompts(), options, choice)

    @app.post("/v1/responses")
    async def respond(body: openai_responses.Responses, request: Request) -> Response:
        return await off_the_loop(
            request, openai_responses.ResponseReply, service, await translated(body, request), body
        )

    @app.post("/v1/messages")
    async def message(body: anthropic.Messages, request: Request) -> Response:
        return anthropic.MessageReply(service, await translated(body, request), body.model, body.stream)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: anthropic.CountTokensRequest, request: Request) -> dict[str, int]:
        messages, options, _ = await translated(body, request)
        return {"input_tokens": len(await off_the_loop(request, engine._count, messages, options))}

    @app.post("/tokenize")
    async def tokenize(body: openai_schema.Tokenize, request: Request) -> Response:
        if (body.prompt is None) == (body.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        options = addressed(body, request) | templated(body) | {"continue_final_message": body.continue_final_message}
        if body.messages:
            reply = body.add_generation_prompt or body.continue_final_message
            tokens = await off_the_loop(request, engine._count, chats.messages(body.messages), options, reply)
        else:
            tokens = await off_the_loop(request, engine._count_text, body.prompt, body.add_special_tokens is not False)
        names = (
            await off_the_loop(request, engine.tokenizer.convert_ids_to_tokens, tokens)
            if body.return_token_strs
            else None
        )
        return Json({"count": len(tokens), "max_model_len": engine._limit, "tokens": tokens, "token_strs": names})

    @app.post("/detokenize")
    async def detokenize(body: openai_schema.Detokenize, request: Request) -> Response:
        service.route(body.model)
        if (largest := max(body.tokens, default=0)) >= max(len(engine.tokenizer), engine._vocab_size):
            raise ApiError(400, f"token id {largest} is out of range", "tokens")
        return Json({"prompt": await off_the_loop(request, service.decode, body.tokens)})

    @app.post("/v1/warm")
    async def warm(body: openai_schema.Warm, request: Request) -> Response:
        if bool(body.text) == bool(body.messages):
            raise ApiError(400, "give either text or messages", "text")
        prompt = body.text or chats.messages(body.messages or [])
        return Warming(service, [(prompt, {"max_new_tokens": 0, **templated(body), **addressed(body, request)})])

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        page = {"has_more": False, "first_id": service.models[0], "last_id": service.models[-1]}
        return {"object": "list", "data": list(map(described, service.models)), **page}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.route(name)
        return described(name)

    @app.get("/v1/stats")
    async def stats(request: Request) -> Response:
        tenant = request.scope["tenant"]
        if service.sees_everything(tenant):
            return Json(await current_stats())
        check_alive()
        return Json(dataclasses.asdict(service.usage[tenant]))

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        if not service.sees_everything(request.scope["tenant"]):
            message = "/metrics covers the requests of all API keys, so it needs the key that --admin-key sets"
            raise ApiError(403, message, code="admin_key_needed")
        return Response(service.metrics.render(await current_stats()), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        check_alive()
        return {"status": "ok", "model": service.settings.name}

    return app
