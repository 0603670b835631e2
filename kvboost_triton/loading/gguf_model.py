"""Builds the empty model that a GGUF file describes, and lists the weights that fill it."""

from __future__ import annotations

import contextlib
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedModel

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
def naming_file(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, KeyError, TypeError, struct.error, StrictDataclassError) as error:
        raise ValueError(f"{file} cannot be read as a GGUF model: {error}") from error


def build(
    file: Path, name: str, settings: dict[str, Any], reader: Any, dtype: str, options: EngineOptions
) -> tuple[PreTrainedModel, Checkpoint]:
    """Return the empty model and its weights. `settings` is the part of the config that transformers has read."""
    with naming_file(file):
        keys = ModelKeys(reader)
        config = gguf_config.build(settings, keys)
    support.check_config(config, options.strict)
    if config.model_type == "gpt_oss":
        raise ValueError(
            f"{file} is of gpt-oss, whose GGUF experts are not read: use its safetensors, which are as small"
        )
    with naming_file(file):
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
    source = Checkpoint(str(file), model, dict(pieces), lambda: None, is_named_unpacked=True)
    return model, source
