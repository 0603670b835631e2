"""Checks the kernels' arguments, in ways that cost a correct launch on a GPU nothing."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import triton
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")
_ON_THE_HOST = "host"  # the one argument that lies in pinned memory by design


def explain_failure(launcher: Callable[..., Any], args: tuple[Any, ...], options: Mapping[str, Any]) -> str | None:
    """Say what is wrong with the tensors of a launch that has failed, if they are no tensors or on several devices."""
    signature = inspect.signature(launcher)
    try:
        given = signature.bind(*args, **options).arguments
    except TypeError:  # Python's own message is clear
        return None
    devices = {}
    for name, value in given.items():
        annotation = signature.parameters[name].annotation
        if isinstance(value, Tensor):
            devices[name] = value.device
        elif annotation == "Tensor" or (annotation == "Tensor | None" and value is not None):
            return f"{name} must be a tensor, not {type(value).__name__}: make one with torch.as_tensor()"
    devices.pop(_ON_THE_HOST, None)
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        return f"the tensors must be on one device, and {places}"
    return None


def slots_within(*, padded: bool = True, **pools: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """In Triton's interpreter, refuse a slot that its pool lacks. `pools` gives each slots argument's pool.

    On a GPU the launcher stays as it is, since reading the slots would wait for the device. With `padded`, a negative
    slot marks padding.
    """

    def decorate(launcher: Callable[P, T]) -> Callable[P, T]:
        if not triton.knobs.runtime.interpret:
            return launcher
        signature = inspect.signature(launcher)

        @functools.wraps(launcher)
        def launch(*args: P.args, **options: P.kwargs) -> T:
            given = signature.bind(*args, **options).arguments
            for name, pool_name in pools.items():
                slots = given[name]
                pool = given[pool_name]
                if slots.is_meta or not slots.numel() or pool.ndim not in (4, 6):
                    continue
                count = math.prod(pool.shape[-4:-2])
                if slots.max() >= count or (not padded and slots.min() < 0):
                    wrong = slots.max() if slots.max() >= count else slots.min()
                    raise ValueError(f"{name} holds {wrong.item()}, and {pool_name} has the slots 0 to {count - 1}")
            return launcher(*args, **options)

        return launch

    return decorate
