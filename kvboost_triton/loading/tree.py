"""Copies and describes a model's tree of modules: their classes, their plain attributes and their tensors."""

from __future__ import annotations

import copy
import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvboost_triton.layers.decoder import tensors
from kvboost_triton.loading import empty, hooks

_SCALARS = {bool, int, str, bytes, type(None), torch.dtype}
# What every module has, what `hooks` looks after, and what does not reach the output of a model in eval mode.
_IGNORED = {*vars(nn.Module()), "forward", "_hf_hook", "_old_forward", "_compiled_call_impl", "_is_hf_initialized"}
_IGNORED |= {"gradient_checkpointing", "_gradient_checkpointing_func"}
_IGNORED_IN_CONFIG = "use_cache", "architectures", "dtype", "transformers_version"
_LIBRARIES = "torch.", "transformers.", "transformers_modules.", "peft."


class Unnameable(Exception):
    """A model runs code of its caller's, so nothing can tell whether another process has the same model."""


def clone(model: PreTrainedModel) -> PreTrainedModel:
    """Copy a model's modules and config, without foreign hooks and compilation. Parameters and buffers are shared."""
    # deepcopy takes what it finds in its memo as already copied.
    memo: dict[int, Any] = {id(shared): shared for shared in tensors(model)}
    modules = [module for module in model.modules() if "_orig_mod" not in module._modules]
    memo |= {id(module): object.__new__(type(module)) for module in modules}
    memo |= {id(module): memo[id(hooks.unwrapped(module))] for module in model.modules() if id(module) not in memo}
    states = copy.deepcopy(list(map(hooks.bare_attributes, modules)), memo)
    for module, state in zip(modules, states, strict=True):
        vars(memo[id(module)]).update(state)
    return memo[id(model)]


def attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that a module's forward may read, apart from its children, parameters and buffers."""
    found = {name: value for name, value in vars(module).items() if name not in _IGNORED}
    if isinstance(module, PreTrainedModel):  # on which trainers keep flags and notes, and `generate` some tensors
        return {name: value for name, value in found.items() if type(value) in (int, float) or name == "config"}
    return found


def frozen(value: Any, of_object: Callable[[Any], Any]) -> Any:
    """Return a value that later changes to this one do not reach. `of_object` is for all but numbers and containers."""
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


def has_foreign_code(model: nn.Module) -> bool:
    """Whether a module's forward is neither PyTorch's nor transformers', so that no test of ours has covered it."""
    homes = {_home(type(module).forward) for module in model.modules()}
    return any(home.startswith("peft.") or not home.startswith(_LIBRARIES) for home in homes)


def departures(model: PreTrainedModel) -> dict[str, Any]:
    """Describe each module that is not as the model's config would make it. The weights' values do not count."""
    built = dict(empty.of_class(type(model), copy.deepcopy(model.config)).named_modules())
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        usual = built.get(name)
        kind = type(module)
        is_usual = type(usual) is kind
        if _home(kind.forward) not in {base.__module__ for base in kind.__mro__}:
            raise Unnameable(f"{kind.__name__}.forward has been patched")
        settings = attributes(module)
        if usual is not None and is_usual:
            expected = attributes(usual)
            settings = {key: settings.get(key) for key in expected if _differs(settings.get(key), expected[key])}
        if settings or not is_usual:
            found[name] = [_name(kind), frozen(settings, _name)]
    return found | dict.fromkeys(built.keys() - dict(model.named_modules()).keys())


def _differs(value: Any, usual: Any) -> bool:
    def outline(item: Any) -> Any:
        if isinstance(item, Tensor):  # the usual one has no values
            return list(item.shape)
        function = getattr(item, "__func__", item)
        return function.__code__ if inspect.isfunction(function) else item if inspect.isbuiltin(item) else type(item)

    return frozen(value, outline) != frozen(usual, outline)


def _home(function: Any) -> str:
    """Return the name of the Python module that defines a function."""
    return getattr(inspect.unwrap(function), "__globals__", {}).get("__name__", "")


def _name(value: Any) -> str:
    """Return a name that means the same in every process, for a library's class, function or object."""
    named = value if hasattr(value, "__qualname__") else type(value)
    if isinstance(value, Tensor) or not f"{named.__module__}.".startswith(_LIBRARIES):
        raise Unnameable(f"it has been given a {named.__qualname__}, which is not part of its config or its weights")
    return named.__qualname__
