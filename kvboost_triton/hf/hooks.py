"""Finds what other libraries attach to a transformers model: wrappers, hooks and replaced methods."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules
from transformers import PreTrainedModel

from kvboost_triton.hf import foreign_code

_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks"
_METHODS = "forward", "prepare_inputs_for_generation"
OF_ACCELERATE = "_hf_hook", "_old_forward", "_original_forward"  # accelerate only moves tensors, or turns autocast on


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside a compiled model or a PeftModel. Anything else is returned as it is."""
    while isinstance(model, nn.Module):
        if "_orig_mod" in model._modules:
            model = model._orig_mod
        elif type(model).__name__ == "PeftMixedModel":
            model = model.base_model.model  # type: ignore[union-attr]
        elif hasattr(type(model), "get_base_model"):
            model = model.get_base_model()  # type: ignore[operator]
        else:
            break
    return model


def foreign_hook(model: PreTrainedModel) -> str | None:
    """Describe a hook, a replaced method or other code that is not transformers' own, if the model has any.

    The engine cannot run these. They expect a padded batch and every token, and may do something else each time.
    """
    if torch_modules._global_forward_pre_hooks or torch_modules._global_forward_hooks:
        return "a forward hook for all modules"
    for name, module in model.named_modules():
        own_hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not all(map(foreign_code.is_of_transformers, own_hooks)):
            return f"a forward hook on {name or 'the model'}"
        for method in _METHODS:
            if method in vars(module) and _is_replaced(module, method):
                return f"a replaced {method} on {name or 'the model'}"
    return foreign_code.find(model)


def bare_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes as the engine's copy gets them: without hooks, and bound to no other module."""
    left_out = {*_METHODS, *OF_ACCELERATE, "generate", "_compiled_call_impl"}
    state = {name: value for name, value in vars(module).items() if name not in left_out}
    for table in _HOOK_TABLES:
        state[table] = type(state[table])(
            item for item in state[table].items() if foreign_code.is_of_transformers(item[1])
        )
    return state


def _is_of_accelerate(method: Any) -> bool:
    """Return whether a method is the wrapper with which accelerate turns mixed precision on."""
    return getattr(getattr(method, "__func__", method), "__globals__", {}).get("__name__", "").startswith("accelerate.")


def _is_replaced(module: nn.Module, name: str) -> bool:
    """Return whether an attribute hides a method with anything but that method itself, compiled or not."""
    if "_orig_mod" in module._modules:
        return False
    method = vars(module)[name]
    if name == "forward" and _is_of_accelerate(method):
        method = vars(module).get("_original_forward", method)
    if name == "forward" and "_hf_hook" in vars(module) and method is not vars(module).get("_original_forward"):
        if not type(module._hf_hook).__module__.startswith("accelerate."):
            return True
        method = module._old_forward
    while hasattr(method, "_torchdynamo_orig_callable"):
        method = method._torchdynamo_orig_callable
    return getattr(method, "__self__", None) is not module or method.__func__ is not getattr(type(module), name, None)
