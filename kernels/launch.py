"""What every kernel's launcher does where there is no card."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
import triton

P = ParamSpec("P")
T = TypeVar("T")


def needs_card(launcher: Callable[P, T]) -> Callable[P, T]:
    """Replace Triton's complaint about its drivers with an error that says what to do."""

    @functools.wraps(launcher)
    def launch(*args: P.args, **options: P.kwargs) -> T:
        try:
            return launcher(*args, **options)
        except RuntimeError as error:
            if torch.cuda.is_available() or triton.knobs.runtime.interpret:
                raise
            twin = f"{launcher.__module__.replace('.kernels.', '.reference.')}.{launcher.__name__}"
            raise RuntimeError(
                f"{launcher.__name__} needs an NVIDIA card, and PyTorch sees none. Call its twin, {twin}, "
                "or set TRITON_INTERPRET=1 before Triton is imported, to run it slowly on the CPU"
            ) from error

    return launch
