"""Times peers in turn, so that a change in the machine's speed falls on all of them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from kvboost_triton import device as devices

Row: TypeAlias = dict[str, Any]


def interleaved(peers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each peer's own measurement. One more round comes first, and is thrown away."""
    names = list(peers)
    measured: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            measured[name].append(peers[name]())
    return {name: statistics.median(values[1:]) for name, values in measured.items()}


def wall_ms(work: Callable[[], object], device: torch.device) -> float:
    devices.synchronize(device)
    start = time.perf_counter()
    work()
    devices.synchronize(device)
    return 1000 * (time.perf_counter() - start)


def kernel_ms(work: Callable[[], object], device: torch.device) -> float:
    """On a card, the time between two events, with the L2 cache flushed."""
    if device.type != "cuda":
        return wall_ms(work, device)
    from triton.testing import do_bench

    return do_bench(work, warmup=5, rep=30, return_mode="median")
