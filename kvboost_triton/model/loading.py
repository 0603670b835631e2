"""Reads a checkpoint, and makes the engine its own copy of a model's module tree."""

from __future__ import annotations

import contextlib
import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import cached_file

from kvboost_triton import device as devices
from kvboost_triton.model import internlm, support
from kvboost_triton.options import EngineOptions

HUB_OPTIONS = ("revision", "cache_dir", "token", "trust_remote_code")


def load(name: str, options: EngineOptions, hub: dict[str, Any]) -> tuple[PreTrainedModel, Any]:
    """The model, on the host and in the dtype that it will run in, and its tokenizer."""
    device = devices.resolve(options.device)
    trusted = bool(hub.pop("trust_remote_code", False))
    settings, _ = PreTrainedConfig.get_config_dict(name, **hub)
    dtype = options.dtype or ("float32" if device.type == "cpu" else "auto")
    if dtype == "auto" and (devices.capability(device) or 80) < 80:
        dtype = "float16" if (settings.get("dtype") or settings.get("torch_dtype")) == "bfloat16" else dtype
    mapped = settings.get("model_type") in internlm.MODEL_TYPES
    if mapped:
        config = internlm.llama_config(settings)
    else:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trusted, **hub)
    support.check_config(config, options.strict)
    tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=trusted, **hub)
    if not mapped:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=trusted, **hub), tokenizer
    model = internlm.as_llama(settings, _read_weights(name, hub), dtype)
    with contextlib.suppress(OSError):  # the file is optional
        model.generation_config = GenerationConfig.from_pretrained(name, **hub)
    return model, tokenizer


def _read_weights(name: str, hub: dict[str, Any]) -> dict[str, Tensor]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if index := cached_file(name, f"{single}.index.json", _raise_exceptions_for_missing_entries=False, **hub):
            shards = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
            paths = [cached_file(name, shard, **hub) for shard in shards]
        elif path := cached_file(name, single, _raise_exceptions_for_missing_entries=False, **hub):
            paths = [path]
        else:
            continue
        weights: dict[str, Tensor] = {}
        for path in paths:
            safe = single.endswith("safetensors")
            weights |= load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return weights
    raise OSError(f"{name} has neither model.safetensors nor pytorch_model.bin")


def adopt(model: PreTrainedModel, options: EngineOptions) -> PreTrainedModel:
    """A copy of the modules and the config that shares the weights, unless those have to be moved or cast."""
    if not isinstance(model, PreTrainedModel) or not hasattr(model, "generate"):
        raise ValueError(
            f"model must be a transformers causal language model, not {type(model).__name__}; "
            "to load one by name, use from_pretrained()"
        )
    if model.config.model_type in internlm.MODEL_TYPES and not isinstance(model, internlm.LlamaForCausalLM):
        original, model = model, internlm.as_llama(model.config.to_dict(), model.state_dict(), model.dtype)
        model.to(original.device).generation_config = original.generation_config
    support.check_config(model.config, options.strict)
    places = {str(weight.device) for weight in model.parameters()}
    if "meta" in places or (len(places) > 1 and options.device is None):
        raise ValueError(
            f"the model's weights must be loaded on one device, and they are on {', '.join(sorted(places))}"
        )
    device = devices.resolve(options.device or model.device)
    dtype = getattr(torch, options.dtype) if options.dtype else model.dtype
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"dtype must be float16, bfloat16 or float32, and the model's is {dtype}")

    # deepcopy takes what it finds in its memo as already copied. Buffers keep their dtype, as inv_freq must.
    memo: dict[int, Any] = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for weight in model.parameters():
        moved = weight.to(device, dtype if weight.dtype == model.dtype else None)
        memo[id(weight)] = weight if moved is weight else nn.Parameter(moved.detach(), requires_grad=False)
    own = copy.deepcopy(model, memo).eval()
    for module in own.modules():  # a compiled forward is bound to the original
        if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
            del module.forward
    return own
