"""Tells the code of transformers, PyTorch and PEFT from code that the caller has put into a model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

LIBRARIES = frozenset(["torch", "transformers", "transformers_modules", "peft", "kvboost_triton"])
# transformers itself calls these where they are installed.
_KERNEL_PACKAGES = frozenset(["kernels", "fla", "causal_conv1d", "mamba_ssm", "flash_attn"])
_INTERFACES = {"_attn_implementation": ALL_ATTENTION_FUNCTIONS, "_experts_implementation": ALL_EXPERTS_FUNCTIONS}


def find(model: PreTrainedModel) -> str | None:
    """Describe code of the caller's that a forward pass would run, if there is any.

    Such code may read anything, so no check could tell when its results change. A package that defines the model's
    config is its architecture, and does not count.
    """
    trusted = trusted_packages(model)
    for config in model.config, model.config.get_text_config():
        for setting, functions in _INTERFACES.items():
            name = getattr(config, setting, None)
            if name in functions and not _packages(functions[name]) <= trusted:
                return f"its own implementation {name!r}"
    classes: set[Any] = {type(module) for module in model.modules()}
    methods = [(cls, "forward") for cls in classes] + [(type(model), "prepare_inputs_for_generation")]
    for cls, method in methods:
        function = getattr(cls, method)
        if not _packages(function) <= trusted:
            return f"its own code in {cls.__name__}.{method}"
        for name in _helper_names(function):
            if not _packages(inspect.unwrap(function).__globals__.get(name)) <= trusted:
                return f"its own code in place of {name}"
    return None


def trusted_packages(model: PreTrainedModel) -> frozenset[str]:
    return LIBRARIES | _KERNEL_PACKAGES | {package_of(type(model.config).__module__)}


def is_of_transformers(function: Any) -> bool:
    """Return whether a function or a method is transformers' own, or a checkpoint's that transformers has loaded."""
    packages = _packages(getattr(function, "__func__", function))
    return bool(packages) and packages <= {"transformers", "transformers_modules"}


def has_peft_layers(model: nn.Module) -> bool:
    return any(package_of(type(module).__module__) == "peft" for module in model.modules())


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _packages(function: Any) -> set[str]:
    """Return the packages that define a function and those that it wraps. `functools.wraps` does not hide them."""
    return {package_of(inner.__globals__.get("__name__")) for inner in _unwrap_chain(function)}


def _unwrap_chain(function: Any) -> Iterator[Any]:
    """Yield a function, and each function inside its partials and decorators."""
    while function is not None:
        if inspect.isfunction(function):
            yield function
        function = getattr(function, "func" if isinstance(function, functools.partial) else "__wrapped__", None)


@functools.lru_cache(1024)
def _helper_names(method: Any) -> frozenset[str]:
    """Return the names of the functions that a method of transformers calls from its own file, directly or not."""
    function = inspect.unwrap(method)
    if not inspect.isfunction(function) or package_of(function.__module__) != "transformers":
        return frozenset()
    names = set[str]()
    queue = [function]
    for caller in queue:
        for name in set(caller.__code__.co_names) - names:
            helper = function.__globals__.get(name)
            if isinstance(helper, nn.Module):  # as transformers makes of a function that a kernel may replace
                helper = inspect.getclosurevars(type(helper).forward).nonlocals.get("func")
            if inspect.isfunction(helper):
                names.add(name)
                if inspect.unwrap(helper).__globals__ is function.__globals__:
                    queue.append(inspect.unwrap(helper))
    return frozenset(names)
