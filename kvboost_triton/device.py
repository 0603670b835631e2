"""The accelerator's side of things: which device, how much memory, and copies from the host."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def resolve(name: str | torch.device | None) -> torch.device:
    """The device of that name, with its index; without a name, the best one present."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cuda", "mps", "cpu"):
        raise ValueError(f"device must be cuda, cuda:N, mps or cpu, not {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    present = torch.cuda.device_count() if device.type == "cuda" else int(torch.backends.mps.is_available())
    if (device.index or 0) >= present:
        raise ValueError(f"device {str(name)!r} is not available: PyTorch sees {present} {device.type} devices here")
    current = torch.cuda.current_device() if device.type == "cuda" else 0
    return torch.device(device.type, current if device.index is None else device.index)


def using(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a card current in this thread. Triton launches on the current card, wherever its tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy to the device without waiting for it. PyTorch keeps the pinned copy alive until it has been read."""
    host = torch.from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


def free_bytes(device: torch.device) -> int:
    """The memory that new tensors can still take; on the host, all of the machine's or the container's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 << 30
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def capability(device: torch.device) -> int | None:
    """86 for an sm_86 card; None for anything that is not an NVIDIA card."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
    if device.type == "mps":
        return "Apple GPU (MPS)"
    name = "CPU"
    with contextlib.suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].split(":")[1].splitlines()[0].strip()
    return f"{name} ({torch.get_num_threads()} threads)"
