"""Models made from a config alone."""

from __future__ import annotations

import threading

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from kvboost_triton.loading import towers


def skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose parameters are on the meta device. Its buffers, which no checkpoint holds, are real."""
    thread = threading.get_ident()

    def hollow(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() == thread and not weight.is_meta:
            return nn.Parameter(torch.empty_like(weight, device="meta"), requires_grad=False)
        return None

    with nn.modules.module.register_module_parameter_registration_hook(hollow):  # type: ignore[arg-type]
        return build(config, dtype)


def of_class(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """A model of a class, with all its tensors on the meta device."""
    with torch.device("meta"):
        return kind(config)


def build(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """A model for text, with random weights."""
    if not towers.is_wrapper(config):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    kind, config = towers.model_class(config)
    return kind._from_config(config, dtype=dtype).eval()
