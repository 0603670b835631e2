"""GGUF files. transformers reads the config and the tokenizer, and the engine the weights."""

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
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.loading import empty, gguf_names, support
from kvboost_triton.loading.checkpoint import Checkpoint, Portion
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
    except (ValueError, IndexError, KeyError, struct.error) as error:
        raise ValueError(f"{file} cannot be read as a GGUF model: {error}") from error


def _rope_divisors(reader: Any, config: Any) -> torch.Tensor | float:
    """What Llama 3's or linear scaling divides the frequencies by. transformers reads no scaling from a file."""
    parameters = config.get_text_config().rope_parameters
    if parameters.get("full_attention", parameters)["rope_type"] != "default":  # then it has
        return 1.0
    rope = {key.partition(".rope.")[2]: field.contents() for key, field in reader.fields.items() if ".rope." in key}
    tensors = {tensor.name: tensor.data for tensor in reader.tensors if tensor.name.startswith("rope_")}
    kind = "longrope" if tensors.keys() - {"rope_freqs.weight"} else rope.get("scaling.type", "linear")
    if kind not in ("linear", "none"):
        raise ValueError(f"it uses {kind} RoPE scaling, which transformers does not read; use its safetensors")
    factor = (rope.get("scaling.factor") or rope.get("scale_linear") or 1.0) if kind == "linear" else 1.0
    return factor * torch.tensor(tensors["rope_freqs.weight"].tolist()) if tensors else factor


def open_checkpoint(
    name: str, dtype: str, options: EngineOptions, hub: dict[str, Any]
) -> tuple[PreTrainedModel, Checkpoint, list[int]]:
    """Returns the empty model, its weights, and the tokens that the file says end a turn."""
    if not importlib.util.find_spec("gguf"):
        raise RuntimeError('gguf_file needs gguf: in a checkout, run pip install ".[gguf]"')
    import gguf

    file = Path(name, hub["gguf_file"])
    if Path(name).is_dir() and not file.is_file():
        raise OSError(f"there is no file {file}")
    with _named(file):
        config = AutoConfig.from_pretrained(name, **_located(name, hub))
    support.check_config(config, options.strict)
    vars(config).pop("quantization_config", None)
    if config.model_type == "gpt_oss":
        raise ValueError(
            f"{file} is of gpt-oss, whose GGUF experts are not read: use its safetensors, which are as small"
        )
    if (config.model_type, config.num_hidden_layers) in _SCALED_BY_WIDTH:
        config.query_pre_attn_scalar = config.hidden_size // config.num_attention_heads
    with _named(file):
        where = {key: hub[key] for key in hub.keys() & {"revision", "cache_dir", "token"}}
        reader = gguf.GGUFReader(str(file) if file.is_file() else hf_hub_download(name, hub["gguf_file"], **where))
        divisors, pieces = _rope_divisors(reader, config), defaultdict[str, list[Portion]](list)
        for tensor in reader.tensors:
            if hasattr(config, setting := _UNREAD_SIZES.get(tensor.name.split(".", 2)[-1], "")):
                setattr(config, setting, int(tensor.shape[0]))
        model = empty.skeleton(config, getattr(torch, dtype))
        for key, piece in gguf_names.pieces(reader, model):
            pieces[key].append(piece)
    for key, frequencies in model.named_buffers():
        if key.endswith("inv_freq") and "sliding_attention" not in key:
            frequencies.copy_(frequencies / divisors)
    source = Checkpoint(str(file), model, dict(pieces), lambda: None)
    source.is_named_unpacked = True
    ends = (reader.get_field(f"tokenizer.ggml.{kind}_token_id") for kind in ("eot", "eom"))
    return model, source, [field.contents() for field in ends if field]


def _located(name: str, hub: dict[str, Any]) -> dict[str, Any]:
    """transformers would prefer a file of that name in the working folder."""
    file = Path(name, hub["gguf_file"])
    return {**hub, "gguf_file": str(file.absolute())} if file.is_file() else hub


def load(name: str, options: EngineOptions, hub: dict[str, Any]) -> tuple[PreTrainedModel, Any, Checkpoint, list[int]]:
    """What `open_checkpoint` does, with the tokenizer in second place."""
    device = devices.resolve(options.device)
    half = "bfloat16" if (devices.capability(device) or 0) >= 80 else "float16"
    model, source, ends = open_checkpoint(
        name, options.dtype or ("float32" if device.type == "cpu" else half), options, hub
    )
    return model, AutoTokenizer.from_pretrained(name, **_located(name, hub)), source, ends
