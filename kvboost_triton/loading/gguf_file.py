"""GGUF files, through transformers' own reader. Their weights are unpacked at load."""

from __future__ import annotations

import contextlib
import importlib.util
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GgufConfig, PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.layers.decoder import decoder_of
from kvboost_triton.loading import support
from kvboost_triton.options import EngineOptions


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


def load(name: str, options: EngineOptions, hub: dict[str, Any]) -> tuple[PreTrainedModel, Any, list[int]]:
    """Returns the model, its tokenizer, and the tokens that the file says end a turn."""
    if missing := [package for package in ("gguf", "accelerate") if not importlib.util.find_spec(package)]:
        raise RuntimeError(f'gguf_file needs {" and ".join(missing)}: in a checkout, run pip install ".[gguf]"')
    import gguf

    file, device = Path(name, hub["gguf_file"]), devices.resolve(options.device)
    if Path(name).is_dir() and not file.is_file():
        raise OSError(f"there is no file {file}")
    # transformers would prefer a file of that name in the working folder.
    hub = {**hub, "gguf_file": str(file.absolute() if file.is_file() else hub["gguf_file"])}
    half = "bfloat16" if (devices.capability(device) or 0) >= 80 else "float16"
    dtype = options.dtype or ("float32" if device.type == "cpu" else half)
    with _named(file):
        config = AutoConfig.from_pretrained(name, **hub)
    support.check_config(config, options.strict)
    with _named(file):
        where = {key: hub[key] for key in hub.keys() & {"revision", "cache_dir", "token"}}
        reader = gguf.GGUFReader(str(file) if file.is_file() else hf_hub_download(name, hub["gguf_file"], **where))
        divisors = _rope_divisors(reader, config)
    unpacked = {"quantization_config": GgufConfig(dequantize=True)}
    with _named(file):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, output_loading_info=True, **unpacked, **hub
        )
    vars(model.config).pop("quantization_config", None)
    if lacking := sorted(report["missing_keys"]):  # transformers has made them up
        raise ValueError(f"{file} lacks the tensor {lacking[0]}")
    # transformers passes over a tensor that it has no name for, and does not report it.
    stored = sum(int(tensor.n_elements) for tensor in reader.tensors if tensor.name.startswith("blk."))
    if (unused := stored - sum(weight.numel() for weight in decoder_of(model).layers.state_dict().values())) > 0:
        raise ValueError(f"the layers in {file} hold {unused} weights for which a {config.model_type} model has no use")
    for key, frequencies in model.named_buffers():
        if key.endswith("inv_freq") and "sliding_attention" not in key:
            frequencies.copy_(frequencies / divisors)
    ends = (reader.get_field(f"tokenizer.ggml.{kind}_token_id") for kind in ("eot", "eom"))
    return model, AutoTokenizer.from_pretrained(name, **hub), [field.contents() for field in ends if field]
