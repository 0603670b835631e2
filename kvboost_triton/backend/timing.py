"""Times work on a device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from kvboost_triton import device as devices

GRAPH_MS = 20  # the work is repeated until a graph takes about so long
MAX_REPEATS = 50


def wall_ms(work: Callable[[], object], device: torch.device) -> float:
    devices.synchronize(device)
    start = time.perf_counter()
    work()
    devices.synchronize(device)
    return 1000 * (time.perf_counter() - start)


def kernel_ms(work: Callable[[], object], device: torch.device) -> float:
    """Return the device's time for some work, from a cold L2 cache. A GPU replays it as a graph, without Python."""
    if not devices.has_graphs(device):
        return wall_ms(work, device)
    work()  # which may compile
    repeats = max(1, min(MAX_REPEATS, int(GRAPH_MS / wall_ms(work, device))))
    flush = torch.empty(2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device)

    def replay_ms(*steps: Callable[[], object]) -> float:
        def repeated() -> None:
            for step in steps * repeats:
                step()

        replay = devices.Recorder(device).capture(repeated)
        return statistics.median(wall_ms(replay, device) for _ in range(5))

    ms = (replay_ms(flush.zero_, work) - replay_ms(flush.zero_)) / repeats
    devices.release_cached(device)  # the graphs' pools
    return ms
