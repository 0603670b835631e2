"""Chooses between the Triton kernels and their PyTorch twins, once for an engine."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton import selfcheck
from kvboost_triton.selfcheck import Shape

_HOMES = {
    "paged_attention": "attention",
    "kv_write": "kv_write",
    "rope_write": "rope",
    "rms_norm": "norm",
    "gated_activation": "activation",
    "paged_gather": "gather",
    "deviation": "deviation",
    "attention_mass": "mass",
    "quantise": "kivi",
    "dequantise": "kivi",
    "awq_matmul": "awq",
    "awq_dequantise": "awq",
}


@dataclass(frozen=True)
class Ops:
    name: str  # "triton" or "torch"
    paged_attention: Callable[..., tuple[Tensor, Tensor | None]]
    kv_write: Callable[..., None]
    rope_write: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    gated_activation: Callable[..., Tensor]
    paged_gather: Callable[..., None]
    deviation: Callable[..., Tensor]
    attention_mass: Callable[..., Tensor]
    quantise: Callable[..., None]
    dequantise: Callable[..., None]
    awq_matmul: Callable[..., Tensor]
    awq_dequantise: Callable[..., Tensor]


@functools.cache
def load(name: str) -> Ops:
    package = "kvboost_triton.kernels" if name == "triton" else "kvboost_triton.reference"
    return Ops(name, **{op: getattr(importlib.import_module(f"{package}.{home}"), op) for op, home in _HOMES.items()})


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, in its interpreter."""
    return importlib.util.find_spec("triton") is not None and importlib.import_module("triton").knobs.runtime.interpret


def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device; None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if interpreting():
        return None
    arch = devices.capability(device)
    if arch is None:
        return f"the kernels need an NVIDIA card (or TRITON_INTERPRET=1), and the device is {device}"
    return None if arch >= 80 else f"the kernels need sm_80 or newer, and this card is sm_{arch}"


def missing_build_tools() -> str | None:
    """What Triton lacks here to build its launcher, and how to get it; None if nothing."""
    needs = {
        "a C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        "Python's headers": Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file(),
    }
    if missing := [name for name, found in needs.items() if not found]:
        return (
            f"Triton needs {' and '.join(missing)}: `apt install gcc python3-dev` on Debian and Ubuntu, "
            "`dnf install gcc python3-devel` on Fedora and RHEL"
        )
    return None


@functools.cache
def _fault(device: torch.device, shape: Shape) -> str | None:
    try:
        failed = [outcome for outcome in selfcheck.run(load("triton"), load("torch"), device, shape) if not outcome.ok]
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, and must not be remembered
    except Exception as error:  # a compiler, a driver or a launch can each fail in its own way
        return ". ".join(filter(None, [f"{type(error).__name__}: {error}".rstrip("."), missing_build_tools()]))
    if failed and interpreting() and shape.dtype == torch.bfloat16:
        return "Triton's interpreter gets bfloat16 arithmetic wrong; use float32 or float16 with it"
    return f"{failed[0].kernel} differs from its reference by {failed[0].error:.2g}" if failed else None


def why_not_kernels(backend: str, device: torch.device, shapes: Iterable[Shape]) -> str | None:
    """Why a model of these shapes runs on the twins; None if it runs on the kernels."""
    if backend == "torch":
        return "backend is torch"
    if backend == "auto" and device.type != "cuda":
        return "the Triton kernels need an NVIDIA card"
    return obstacle(device) or next(filter(None, (_fault(device, shape) for shape in shapes)), None)


def choose(backend: str, device: torch.device, shapes: Iterable[Shape]) -> Ops:
    """The operations for a model's shapes. Checking the kernels also compiles all that the model will launch."""
    if (cause := why_not_kernels(backend, device, shapes)) is None:
        return load("triton")
    if backend == "triton":
        raise RuntimeError(f"backend='triton' cannot be used: {cause}")
    if backend == "auto" and device.type == "cuda":
        warnings.warn(f"running on plain PyTorch, which is slower than the Triton kernels: {cause}", stacklevel=2)
    return load("torch")
