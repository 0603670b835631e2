"""Shards a model's linear layers among the ranks, as its own `tp_plan` says.

The shards are plain tensors rather than DTensors, so that everything else treats a rank's model as any other.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.hf.model_types import PLAIN
from kvboost_triton.layers.moe import chosen_per_token
from kvboost_triton.model.tensor_parallel import Ranks, place_in_job
from kvboost_triton.options import EngineOptions

_AXES = {"colwise": 0, "rowwise": 1}


def _refuse(what: str) -> ValueError:
    return ValueError(f"tensor_parallel does not work with {what}")


def on_own_device(options: EngineOptions) -> EngineOptions:
    """Return the options with `device` set to this rank's GPU."""
    place_in_job()
    if devices.resolve(options.device).type == "mps":
        raise _refuse("Apple GPUs")
    if devices.resolve(options.device).type == "cpu":
        return dataclasses.replace(options, device="cpu")
    gpu = f"cuda:{os.environ['LOCAL_RANK']}"
    if options.device not in (None, "auto", "cuda", gpu):
        raise _refuse(f"device={options.device!r}: each rank takes its own GPU. Choose them with CUDA_VISIBLE_DEVICES")
    return dataclasses.replace(options, device=str(devices.resolve(gpu)))


def _planned(model: PreTrainedModel) -> Iterator[tuple[str, Any, str]]:
    """Yield the name, module and style of each module to shard. The embedding and the head stay whole."""
    for name, module in model.named_modules():
        style = (model.tp_plan or {}).get(re.sub(r"\.\d+\.", ".*.", name), "replicated")
        if ".layers." in name and not style.startswith("replicated"):
            yield name, module, style


def shard(model: PreTrainedModel, device: torch.device, quantised: bool) -> None:
    """Replace the weights in the engine's copy of a model with this rank's shards."""
    rank, world_size = place_in_job()
    config = model.config.get_text_config()
    planned = list(_planned(model))
    if quantised:
        raise _refuse("quantised checkpoints")
    if chosen_per_token(config):
        raise _refuse("MoE models")
    obstacle = next((f"its plan has {name} as {style}" for name, _, style in planned if style not in _AXES), None)
    if obstacle or not planned or config.model_type not in PLAIN:
        raise _refuse(f"{config.model_type} models: {obstacle or 'there is no tested tp_plan for them'}")
    for name in "num_attention_heads", "num_key_value_heads", "intermediate_size":
        if (count := getattr(config, name, None) or 0) % world_size:
            raise _refuse(f"{world_size} ranks for this model: its {name}, {count}, does not divide among them")
    for _, module, style in planned:
        bias = module.bias if style == "colwise" or rank == 0 else None  # a sum over the ranks must have it once
        for name, whole_tensor in ("weight", module.weight), ("bias", bias):
            part = None if whole_tensor is None else whole_tensor.detach()
            if part is not None and part.ndim > _AXES[style]:
                part = part.chunk(world_size, _AXES[style])[rank].to(
                    device, memory_format=torch.contiguous_format, copy=True
                )
            setattr(module, name, None if part is None else nn.Parameter(part, False))
        module.out_features, module.in_features = module.weight.shape


def connect(model: PreTrainedModel, ranks: Ranks) -> None:
    """Sum the layers' outputs over the ranks. The dry runs at load come before this, each on one shard."""
    for _, module, style in _planned(model):
        if style == "rowwise":
            module.register_forward_hook(lambda module, args, output: ranks.total(output))
