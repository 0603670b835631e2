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

from kvboost_triton.checkpoints import gguf_config, gguf_layouts, gguf_names, gguf_rope, gguf_sampling, gguf_settings
from kvboost_triton.checkpoints.gguf_keys import ModelKeys
from kvboost_triton.checkpoints.gguf_parts import value_of
from kvboost_triton.checkpoints.reader import Checkpoint, WeightShard
from kvboost_triton.hf import skeleton, support
from kvboost_triton.options import EngineOptions

# What transformers leaves at its defaults: the attention's scale in the 27B Gemmas, and sizes that these tensors show.
_SCALED_BY_WIDTH = ("gemma2", 46), ("gemma3_text", 62)
_UNREAD_SIZES = {
    "ffn_down_exps.weight": "moe_intermediate_size",
    "ffn_down_shexp.weight": "shared_expert_intermediate_size",
}
_GEMMA_4_ENDS = "<eos>", "<turn|>", "<|tool_response>"  # the last follows a tool call
_UNREADABLE = (
    ValueError,
    LookupError,
    TypeError,
    ZeroDivisionError,
    NotImplementedError,
    struct.error,
    StrictDataclassError,
)


@contextlib.contextmanager
def naming_file(file: Path) -> Iterator[None]:
    """Add the file's name to the errors that show it to be unreadable."""
    try:
        yield
    except _UNREADABLE as error:
        raise ValueError(f"{file} cannot be read as a GGUF model: {error}") from error


def build(file: Path, name: str, reader: Any, dtype: str, options: EngineOptions) -> tuple[PreTrainedModel, Checkpoint]:
    """Return the empty model and its weights. `file` is on this machine, and holds the keys."""
    with naming_file(file):
        keys = ModelKeys(reader)
        settings = gguf_settings.read(file, reader, keys)
        config = gguf_config.build(settings, keys)
    support.check_config(config, options.strict)
    with naming_file(file):
        if (config.model_type, config.num_hidden_layers) in _SCALED_BY_WIDTH:
            settings["query_pre_attn_scalar"] = config.hidden_size // config.num_attention_heads
        config = gguf_config.complete(settings, config, keys)
        config.name_or_path = name
        vars(config).pop("quantization_config", None)
        divisors = gguf_rope.apply(config, keys, reader)
        keys.finish(options.strict)
        pieces = defaultdict[str, list[WeightShard]](list)
        tensors = list(gguf_layouts.tensors(reader, config, keys.take("nextn_predict_layers", 0)))
        for tensor in tensors:
            setting = _UNREAD_SIZES.get(tensor.name.split(".", 2)[-1])
            if setting and hasattr(config, setting):
                setattr(config, setting, int(tensor.shape[0]))
        model = skeleton.skeleton(config, getattr(torch, dtype))
        for key, piece in gguf_names.pieces(tensors, keys.architecture, model):
            pieces[key].append(piece)
    for key, frequencies in model.named_buffers():
        if key.endswith("inv_freq") and "sliding_attention" not in key:
            frequencies.copy_(frequencies / divisors)
    for setting, value in gguf_sampling.read(reader).items():
        setattr(model.generation_config, setting, value)
    if more_ends := _more_end_tokens(reader, keys.architecture):
        stated = model.generation_config.eos_token_id
        ends = [stated] if isinstance(stated, int) else stated or []
        model.generation_config.eos_token_id = list(dict.fromkeys(ends + more_ends))
    checkpoint = Checkpoint(str(file), model, dict(pieces), lambda: None, is_named_unpacked=True)
    return model, checkpoint


def _more_end_tokens(reader: Any, architecture: str) -> list[int]:
    """Return the tokens that end an answer, beside the one that every file states.

    They go into the generation config alone, since the model's config is part of its identity in the cache.
    """
    ends = value_of(reader, "tokenizer.ggml.eos_token_ids", [])  # Ollama's
    if architecture == "gemma4":
        tokens = value_of(reader, "tokenizer.ggml.tokens", [])
        ends += [id_ for id_, token in enumerate(tokens) if token in _GEMMA_4_ENDS]
    return ends
