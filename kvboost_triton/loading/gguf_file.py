"""GGUF files. transformers reads the tokenizer and a part of the config, and the engine the rest and the weights."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.loading import gguf_model
from kvboost_triton.loading.checkpoint import Checkpoint
from kvboost_triton.options import EngineOptions


def open_checkpoint(
    name: str, dtype: str, options: EngineOptions, hub: dict[str, Any]
) -> tuple[PreTrainedModel, Checkpoint, Any]:
    """Return the empty model, its weights, and the file's reader."""
    if not importlib.util.find_spec("gguf"):
        raise RuntimeError('gguf_file needs gguf: in a checkout, run pip install ".[gguf]"')
    import gguf

    file = Path(name, hub["gguf_file"])
    if Path(name).is_dir() and not file.is_file():
        raise OSError(f"there is no file {file}")
    with gguf_model.naming_file(file):
        settings, _ = PreTrainedConfig.get_config_dict(name, **_located(name, hub))
        where = {key: hub[key] for key in hub.keys() & {"revision", "cache_dir", "token"}}
        reader = gguf.GGUFReader(str(file) if file.is_file() else hf_hub_download(name, hub["gguf_file"], **where))
    model, source = gguf_model.build(file, name, settings, reader, dtype, options)
    return model, source, reader


def _located(name: str, hub: dict[str, Any]) -> dict[str, Any]:
    """transformers would prefer a file of that name in the working folder."""
    file = Path(name, hub["gguf_file"])
    return {**hub, "gguf_file": str(file.absolute())} if file.is_file() else hub


def load(name: str, options: EngineOptions, hub: dict[str, Any]) -> tuple[PreTrainedModel, Any, Checkpoint, list[int]]:
    """Return the empty model, its tokenizer, its weights, and the tokens that the file says end a turn."""
    device = devices.resolve(options.device)
    half = "bfloat16" if (devices.capability(device) or 0) >= 80 else "float16"
    model, source, reader = open_checkpoint(
        name, options.dtype or ("float32" if device.type == "cpu" else half), options, hub
    )
    tokenizer = AutoTokenizer.from_pretrained(name, **_located(name, hub))
    _add_stated_tokens(tokenizer, reader)
    ends = (reader.get_field(f"tokenizer.ggml.{kind}_token_id") for kind in ("eot", "eom"))
    return model, tokenizer, source, [field.contents() for field in ends if field]


def _add_stated_tokens(tokenizer: Any, reader: Any) -> None:
    """Have the tokenizer put BOS and EOS around a text as the file says. transformers 5.17 does not read that."""
    if reader.get_field("tokenizer.ggml.model").contents() == "gemma4":  # its own adds none, whatever the file says
        return
    for setting in "add_bos_token", "add_eos_token":
        field = reader.get_field(f"tokenizer.ggml.{setting}")
        if field and field.contents() != getattr(tokenizer, setting):
            setattr(tokenizer, setting, field.contents())
