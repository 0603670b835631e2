"""Builds models from a config alone."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from kvboost_triton.hf import multimodal


def skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Return a model whose parameters are on the meta device. Its buffers, which no checkpoint holds, are real."""
    with _parameters_on_meta():
        return build(config, dtype)


def of_class(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Return a skeleton of a given class, with its buffers on the CPU. The random generator is left as it was."""
    with _parameters_on_meta(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        return model_class(config)


def _parameters_on_meta() -> contextlib.AbstractContextManager[Any]:
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() == thread and not weight.is_meta:
            return nn.Parameter(torch.empty_like(weight, device="meta"), requires_grad=False)
        return None

    return nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]


def build(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Return a model for text, with random weights."""
    if not multimodal.needs_model_class(config):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model_class, config = multimodal.model_class(config)
    return model_class._from_config(config, dtype=dtype).eval()
