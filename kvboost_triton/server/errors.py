"""Errors in OpenAI's shape."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from starlette.responses import JSONResponse

_TYPES = {401: "authentication_error", 500: "server_error", 503: "server_error", 504: "timeout_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def encode(content: Any) -> bytes:
    """Serialise as JSON, in ASCII: a request may hold half of a surrogate pair, and an error may quote it."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Json:
        return Json(self.body, self.status, {**_HEADERS.get(self.status, {}), **(headers or {})})


def unsupported(param: str, instead: str = "") -> ApiError:
    message = f"{param} is not supported, and would change the answer{instead and '; ' + instead}"
    return ApiError(400, message, param, "unsupported_parameter")


def from_validation(faults: Sequence[Mapping[str, Any]]) -> ApiError:
    """Make a 400 of pydantic's complaints. Of a union's, the one that got furthest says most."""
    fault = max(
        (found for found in faults if found["loc"][:2] == faults[0]["loc"][:2]), key=lambda found: len(found["loc"])
    )
    path = [
        str(part)
        for part in fault["loc"][1:]
        if isinstance(part, int) or not (part in ("str", "constrained-str") or "[" in part)
    ]
    if fault["type"] == "json_invalid" or not path:
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    param = ".".join(path)[:200]
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not a parameter that this server knows", param, "unknown_parameter")
    return ApiError(400, f"{param}: {fault['msg']}", param)


def from_engine(error: Exception, alive: bool) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if not alive:
        return ApiError(503, "the engine has stopped", code="engine_stopped")
    if isinstance(error, torch.OutOfMemoryError):
        return ApiError(503, "the device is out of memory", code="out_of_memory")
    logging.getLogger("kvboost_triton").error("a request failed", exc_info=error)
    return ApiError(500, str(error) if isinstance(error, FloatingPointError) else "the request failed: see the log")
