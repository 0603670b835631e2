"""GGUF files. transformers reads the tokenizer and a part of the config, and the engine the rest and the weights."""

from __future__ import annotations

import contextlib
import importlib.util
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.loading import empty, gguf_config, gguf_names, gguf_rope, gguf_sampling, support
from kvboost_triton.loading.checkpoint import Checkpoint, Portion
from kvboost_triton.loading.gguf_keys import ModelKeys
from kvboost_triton.options import EngineOptions

# What transformers leaves at its defaults: the attention's scale in the 27B Gemmas, and sizes that these tensors show.
_SCALED_BY_WIDTH = ("gemma2", 46), ("gemma3_text", 62)
_UNREAD_SIZES = {
    "ffn_down_exps.weight": "moe_intermediate_size",
    "ffn_down_shexp.weight": "shared_expert_intermediate_size",
}


@contextlib.contextmanager
def _named(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, KeyError, TypeError, struct.error, StrictDataclassError) as error:
        raise ValueError(f"{file} cannot be read as a GGUF model: {error}") from error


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
    with _named(file):
        settings, _ = PreTrainedConfig.get_config_dict(name, **_located(name, hub))
        where = {key: hub[key] for key in hub.keys() & {"revision", "cache_dir", "token"}}
        reader = gguf.GGUFReader(str(file) if file.is_file() else hf_hub_download(name, hub["gguf_file"], **where))
        keys = ModelKeys(reader)
        config = gguf_config.build(settings, keys)
    support.check_config(config, options.strict)
    if config.model_type == "gpt_oss":
        raise ValueError(
            f"{file} is of gpt-oss, whose GGUF experts are not read: use its safetensors, which are as small"
        )
    with _named(file):
        if (config.model_type, config.num_hidden_layers) in _SCALED_BY_WIDTH:
            settings["query_pre_attn_scalar"] = config.hidden_size // config.num_attention_heads
        config = gguf_config.complete(settings, config, keys)
        config.name_or_path = name
        vars(config).pop("quantization_config", None)
        divisors = gguf_rope.apply(config, keys, reader)
        keys.finish(options.strict)
        pieces = defaultdict[str, list[Portion]](list)
        for tensor in reader.tensors:
            if hasattr(config, setting := _UNREAD_SIZES.get(tensor.name.split(".", 2)[-1], "")):
                setattr(config, setting, int(tensor.shape[0]))
        model = empty.skeleton(config, getattr(torch, dtype))
        for key, piece in gguf_names.pieces(reader, model):
            pieces[key].append(piece)
    for key, frequencies in model.named_buffers():
        if key.endswith("inv_freq") and "sliding_attention" not in key:
            frequencies.copy_(frequencies / divisors)
    for setting, value in gguf_sampling.read(reader).items():
        setattr(model.generation_config, setting, value)
    source = Checkpoint(str(file), model, dict(pieces), lambda: None)
    source.is_named_unpacked = True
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
