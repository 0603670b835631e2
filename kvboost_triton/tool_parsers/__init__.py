"""Finds tool calls in a model's text as it comes, in time that is linear in the text's length."""

from kvboost_triton.tool_parsers.calls import Call, Tools
from kvboost_triton.tool_parsers.parser import Parser
from kvboost_triton.tool_parsers.styles import (
    Bare,
    Gemma,
    Glm,
    Hermes,
    Llama3,
    Mistral,
    Olmo,
    Pythonic,
    Xml,
    style_of,
)

__all__ = [
    "Bare",
    "Call",
    "Gemma",
    "Glm",
    "Hermes",
    "Llama3",
    "Mistral",
    "Olmo",
    "Parser",
    "Pythonic",
    "Tools",
    "Xml",
    "style_of",
]
