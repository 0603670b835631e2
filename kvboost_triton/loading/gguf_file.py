"""Loads a GGUF file. transformers reads a part of the config, and the engine the rest, the tokenizer and the weights."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.loading import gguf_model, gguf_parts
from kvboost_triton.loading.checkpoint import Checkpoint
from kvboost_triton.loading.gguf_parts import JoinedReader, value_of
from kvboost_triton.options import EngineOptions


def open_checkpoint(
    name: str, dtype: str, options: EngineOptions, hub: Mapping[str, Any]
) -> tuple[PreTrainedModel, Checkpoint, JoinedReader]:
    """Return the empty model, its weights, and the file's reader."""
    if not importlib.util.find_spec("gguf"):
        raise RuntimeError('gguf_file needs gguf: in a checkout, run pip install ".[gguf]"')
    reader = gguf_parts.read(name, hub)
    file = reader.paths[0]
    with gguf_model.naming_file(file):
        # By its whole path, since transformers would prefer a file of that name in the working folder.
        settings, _ = PreTrainedConfig.get_config_dict(file.parent, gguf_file=str(file.absolute()))
    if len(reader.paths) > 1:
        settings |= {key: value for key, value in _shown_by_tensors(reader).items() if key in settings}
    model, source = gguf_model.build(file, name, settings, reader, dtype, options)
    return model, source, reader


def _shown_by_tensors(reader: JoinedReader) -> dict[str, bool]:
    """Return the settings that transformers takes from the names of the tensors, of which it sees one part's only."""
    names = {tensor.name.split(".", 2)[-1] if tensor.name.startswith("blk.") else tensor.name for tensor in reader.tensors}
    return {
        "tie_word_embeddings": "output.weight" not in names,
        "use_qkv_bias": "attn_q.bias" in names,
        "use_parallel_residual": "ffn_norm.weight" not in names,
        "conv_bias": "shortconv.in_proj.bias" in names,
    }


def default_dtype(options: EngineOptions) -> str:
    """Return the dtype to run in, which a file of quantised blocks does not state."""
    device = devices.resolve(options.device)
    half = "bfloat16" if (devices.capability(device) or 0) >= 80 else "float16"
    return options.dtype or ("float32" if device.type == "cpu" else half)


def turn_ends(reader: JoinedReader) -> list[int]:
    """Return the tokens that the file says end a turn."""
    ends = (value_of(reader, f"tokenizer.ggml.{kind}_token_id") for kind in ("eot", "eom"))
    return [token for token in ends if token is not None]
