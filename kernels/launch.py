"""Launches kernels with little host work, and explains the launches that fail."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import triton
from torch import Tensor

from kvboost_triton.kernels.arguments import explain_failure
from kvboost_triton.kernels.tiles import PLANS, current_device

P = ParamSpec("P")
T = TypeVar("T")
MAX_PLANS = 8192  # all are forgotten at this many


def on_grid(kernel: Any, *grid: int) -> Callable[..., Any]:
    """Return `kernel[grid]` with FMA fusion on. Triton 3.9 warns unless a launch asks, and 3.10 turns it off."""
    return functools.partial(kernel[grid], enable_fp_fusion=True)


class Launch:
    """Holds a kernel with its grid and all its arguments but the tensors, which come first.

    From the second call on it skips Triton's search for the binary, which is most of a launch's host time. So every
    call's tensors must have the same dtypes and alignments, as they do where the launch is `planned` from them.
    """

    _run: Any
    _stream: Any
    _handles: Any

    def __init__(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        self._kernel = kernel
        self._grid = grid
        self._named = arguments
        self._values = [arguments[name] for name in kernel.arg_names if name in arguments]
        self._binary: Any = None

    def __call__(self, *tensors: Tensor | None) -> None:
        if self._binary is not None:
            self._run(self._stream(), *self._handles, *tensors, *self._values)
        elif binary := self.through_triton(*tensors):  # the interpreter has none
            driver = triton.runtime.driver.active
            self._run = functools.partial(binary.run, *(*self._grid, 1, 1)[:3])
            self._stream = functools.partial(driver.get_current_stream, driver.get_current_device())
            self._handles = binary.function, binary.packed_metadata, None, None, None  # with no profiler's hooks
            self._binary = binary

    def through_triton(self, *tensors: Tensor | None) -> Any:
        return on_grid(self._kernel, *self._grid)(*tensors, **self._named)


def planned(plan: Callable[..., T]) -> Callable[..., T]:
    """Cache a function's result by the GPU and its arguments. A tensor counts by shape, strides, dtype, alignment."""

    @functools.wraps(plan)
    def remembered(*args: Any) -> T:
        forms = [
            (arg.shape, arg.stride(), arg.dtype, arg.data_ptr() & 15) if isinstance(arg, Tensor) else arg
            for arg in args
        ]
        key = (plan, current_device(), *forms)
        found = PLANS.get(key)
        if found is None:
            if len(PLANS) >= MAX_PLANS:
                PLANS.clear()
            found = plan(*args)
            PLANS[key] = found
        return found

    return remembered


def needs_gpu(launcher: Callable[P, T]) -> Callable[P, T]:
    """Replace the complaint about a missing driver or a wrong argument with an error that says what to do."""

    @functools.wraps(launcher)
    def launch(*args: P.args, **options: P.kwargs) -> T:
        try:
            return launcher(*args, **options)
        except (AttributeError, TypeError, ValueError) as error:
            if cause := explain_failure(launcher, args, options):
                raise ValueError(f"{launcher.__name__}: {cause}") from error
            raise
        except RuntimeError as error:
            if torch.cuda.is_available() or triton.knobs.runtime.interpret:
                raise
            reference = f"{launcher.__module__.replace('.kernels.', '.reference.')}.{launcher.__name__}"
            raise RuntimeError(
                f"{launcher.__name__} needs an NVIDIA GPU, and PyTorch sees none. Call {reference}, "
                "or set TRITON_INTERPRET=1 before Triton is imported, to run it slowly on the CPU"
            ) from error

    return launch
