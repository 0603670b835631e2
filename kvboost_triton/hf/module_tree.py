"""Copies and describes a model's tree of modules: their classes, their plain attributes and their tensors."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from kvboost_triton.hf import hooks
from kvboost_triton.layers.parts import tensors

_SCALARS = {bool, int, str, bytes, type(None), torch.dtype}
# What every module has, what `hooks` looks after, and what does not reach the output of a model in eval mode.
_IGNORED = {*vars(nn.Module()), "forward", *hooks.OF_ACCELERATE, "_compiled_call_impl", "_is_hf_initialized"}
_IGNORED |= {"gradient_checkpointing", "_gradient_checkpointing_func"}
_IGNORED_IN_CONFIG = "use_cache", "architectures", "dtype", "transformers_version"


def clone(model: PreTrainedModel) -> PreTrainedModel:
    """Copy a model's modules and config, without foreign hooks and compilation. Parameters and buffers are shared."""
    # deepcopy takes what it finds in its memo as already copied.
    memo: dict[int, Any] = {id(shared): shared for shared in tensors(model)}
    modules = [module for module in model.modules() if "_orig_mod" not in module._modules]
    memo |= {id(module): object.__new__(type(module)) for module in modules}
    memo |= {id(module): memo[id(hooks.unwrapped(module))] for module in model.modules() if id(module) not in memo}
    memo |= {id(value): value for module in modules for value in _not_copied(module)}
    states = copy.deepcopy(list(map(hooks.bare_attributes, modules)), memo)
    for module, state in zip(modules, states, strict=True):
        vars(memo[id(module)]).update(state)
    return memo[id(model)]


def _not_copied(module: nn.Module) -> list[Any]:
    """Return a module's plain tensors, and whatever a program has noted on a model. Not all of that can be copied."""
    values = [value for name, value in vars(module).items() if name not in _IGNORED]
    if isinstance(module, PreTrainedModel):
        return [value for value in values if not isinstance(value, PreTrainedConfig | GenerationConfig | MethodType)]
    return [value for value in values if isinstance(value, Tensor)]


def attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that a module's forward may read, apart from its children, parameters and buffers."""
    found = {name: value for name, value in vars(module).items() if name not in _IGNORED}
    if isinstance(module, PreTrainedModel):  # on which trainers keep flags and notes, and `generate` some tensors
        return {name: value for name, value in found.items() if type(value) in (int, float) or name == "config"}
    return found


def state(module: nn.Module) -> dict[str, Any]:
    """Return all that a module's output depends on, apart from its children."""
    found = attributes(module) | module._parameters | module._buffers
    if "longrope" in str(found.get("rope_type")):  # whose forward picks `inv_freq` anew from its other buffers
        return {name: value for name, value in found.items() if "original" in name or not name.endswith("inv_freq")}
    return found


def frozen(value: Any, of_object: Callable[[Any], Any]) -> Any:
    """Return a snapshot of a value, which later changes do not reach.

    `of_object` describes whatever is neither a scalar nor a container.
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, float):
        return value if value == value else "nan"
    if isinstance(value, list | tuple):
        return [frozen(item, of_object) for item in value]
    if isinstance(value, dict):
        return {str(key): frozen(item, of_object) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value.name if isinstance(value, enum.Enum) else of_object(value)


def config_settings(config: PreTrainedConfig) -> Mapping[str, Any]:
    """Return the settings of a config that a forward pass may read."""
    return {
        name: value
        for name, value in vars(config).items()
        if not (name.startswith("_") or name.endswith("_token_id") or name in _IGNORED_IN_CONFIG)
    }
