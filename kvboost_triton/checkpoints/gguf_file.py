"""Opens a GGUF file as an empty model and the weights that fill it."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.checkpoints import gguf_model, gguf_parts
from kvboost_triton.checkpoints.gguf_parts import JoinedReader, value_of
from kvboost_triton.checkpoints.reader import Checkpoint
from kvboost_triton.options import EngineOptions


def open_checkpoint(
    name: str, dtype: str, options: EngineOptions, hub: Mapping[str, Any]
) -> tuple[PreTrainedModel, Checkpoint, JoinedReader]:
    """Return the empty model, its weights, and the file's reader."""
    if not importlib.util.find_spec("gguf"):
        raise RuntimeError('gguf_file needs gguf: in a checkout, run pip install ".[gguf]"')
    reader = gguf_parts.read(name, hub)
    model, checkpoint = gguf_model.build(reader.paths[0], name, reader, dtype, options)
    return model, checkpoint, reader


def default_dtype(options: EngineOptions) -> str:
    """Return the dtype to run in, which a file of quantised blocks does not state."""
    device = devices.resolve(options.device)
    half = "bfloat16" if (devices.capability(device) or 0) >= devices.BF16_CAPABILITY else "float16"
    return options.dtype or ("float32" if device.type == "cpu" else half)


def turn_ends(reader: JoinedReader) -> list[int]:
    """Return the tokens that the file says end a turn."""
    ends = (value_of(reader, f"tokenizer.ggml.{kind}_token_id") for kind in ("eot", "eom"))
    return [token for token in ends if token is not None]
