"""Reads the defaults for sampling that a GGUF file recommends."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

_PREFIX = "general.sampling."
_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Samplers that the engine lacks: the key that turns each on, and its other keys.
_LACKING = {"xtc_probability": ("xtc_threshold",), "mirostat": ("mirostat_tau", "mirostat_eta")}
_WHOLE_CONTEXT = -1


def read(reader: Any) -> dict[str, Any]:
    """Return the settings for a `GenerationConfig`, and warn of those that the engine does not apply."""
    stated = {
        key.removeprefix(_PREFIX): _value(field) for key, field in reader.fields.items() if key.startswith(_PREFIX)
    }
    settings = {name: stated.pop(key) for key, name in _NAMES.items() if key in stated}
    if suppressed := reader.get_field("tokenizer.ggml.suppress_tokens"):
        settings["suppress_tokens"] = suppressed.contents()

    penalised_tokens = stated.get("penalty_last_n")
    if penalised_tokens == 0:
        settings.pop("repetition_penalty", None)
    if penalised_tokens == _WHOLE_CONTEXT or settings.get("repetition_penalty", 1) == 1:
        stated.pop("penalty_last_n", None)
    for switch, others in _LACKING.items():
        for key in others if stated.get(switch) else (switch, *others):
            stated.pop(key, None)
    if stated:
        warnings.warn(
            f"the GGUF file sets {', '.join(_PREFIX + key for key in stated)}, which the engine does not apply: "
            "its output may differ from llama.cpp's",
            stacklevel=2,
        )
    return settings


def _value(field: Any) -> Any:
    """Return a field's value. A float is as it was before it was put into 32 bits: 0.95, and not 0.949999988."""
    value = field.contents()
    return float(str(np.float32(value))) if isinstance(value, float) else value
