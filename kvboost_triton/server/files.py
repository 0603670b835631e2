"""Reads the text files that OpenAI's clients attach to a message."""

from __future__ import annotations

import base64
import re

from kvboost_triton.server.errors import ApiError
from kvboost_triton.user_input import user_text

_TEXT_URL = re.compile(
    r"data:(text/[\w.+-]+|application/([\w.-]+\+)?(json|xml|yaml|x-yaml|toml|javascript|sql|x-sh))(;[^,]*)?;base64,",
    re.IGNORECASE,
)


def is_text(data_url: str) -> bool:
    """Return whether a file is a base64 data URL that declares a type of text."""
    return _TEXT_URL.match(data_url) is not None


def read(filename: str, data_url: str) -> str:
    """Return a text file's name and contents, as the model gets them. Any other file is a 400."""
    named = f"the file {filename!r:.200}" if filename else "a file"
    if not is_text(data_url):
        message = f"{named} is not text, or is not in the request: send file_data as data:text/plain;base64,..."
        raise ApiError(400, message, "file_data", "unsupported_parameter")
    try:
        data = base64.b64decode(data_url.partition(",")[2], validate=True)
    except ValueError as error:
        raise ApiError(400, f"{named} must be UTF-8 text in base64 ({error})", "file_data") from None
    try:
        text = user_text.decode(data, named)
    except ValueError as error:
        raise ApiError(400, str(error), "file_data") from None
    return "\n".join(filter(None, [filename, text]))
