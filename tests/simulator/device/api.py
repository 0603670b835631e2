"""Puts the GPU behind `torch.cuda`."""

from __future__ import annotations

import atexit
import warnings
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from tests.simulator import counts
from tests.simulator.device import graphs, memory, operators, streams
from tests.simulator.device.native import lib
from tests.simulator.device.streams import Stream, index_of
from tests.simulator.settings import ARCHITECTURE, SETTINGS

_kept: list[object] = []


def _properties(device: Any = None) -> SimpleNamespace:
    major, minor = divmod(SETTINGS.arch, 10)
    return SimpleNamespace(
        name="Simulated GPU",
        uuid=f"simulated-{index_of(device)}",
        major=major,
        minor=minor,
        total_memory=SETTINGS.memory,
        multi_processor_count=ARCHITECTURE.processors,
        shared_memory_per_block_optin=ARCHITECTURE.shared_bytes,
        max_threads_per_multi_processor=1536,
        regs_per_multiprocessor=65_536,
        warp_size=32,
        memory_clock_rate=9_751_000,
        memory_bus_width=384,
        L2_cache_size=6 << 20,
    )


def _statistic(numbers: Counter[int]) -> Callable[..., int]:
    def read(device: Any = None) -> int:
        memory.collect()
        return numbers[index_of(device)]

    return read


def _reset_peaks(device: Any = None) -> None:
    memory.collect()
    gpu = index_of(device)
    memory.PEAK_ALLOCATED[gpu] = memory.ALLOCATED[gpu]
    memory.PEAK_RESERVED[gpu] = memory.RESERVED[gpu]


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = lib.current()
    lib.set_current(index)
    return before


@streams.locked
def _record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")
    if found := memory.find(tensor.data_ptr()):
        found.recorded.add(stream.queue)


def _clone_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """A CPU build's constructor of storages knows no `cuda`."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def install() -> None:
    lib.install(SETTINGS.gpus, memory.allocate, memory.is_pinned, streams.synchronize, operators.VIEWS)
    replaced = {
        "_initialized": True,
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: SETTINGS.gpus,
        "current_device": lib.current,
        "set_device": lambda device: _exchange_device(device if isinstance(device, int) else index_of(device)),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or SETTINGS.arch >= 80,
        "synchronize": streams.synchronize,
        "Stream": Stream,
        "Event": streams.Event,
        "current_stream": lambda device=None: Stream(queue=streams.current(device)),
        "default_stream": lambda device=None: Stream(queue=streams.DEFAULTS[index_of(device)]),
        "set_stream": streams.set_stream,
        "CUDAGraph": graphs.CUDAGraph,
        "graph_pool_handle": graphs.graph_pool_handle,
        "is_current_stream_capturing": lambda: streams.current().capture is not None,
        "cudart": memory.Runtime,
        "empty_cache": memory.empty_cache,
        "mem_get_info": lambda device=None: (memory.free_bytes(index_of(device)), SETTINGS.memory),
        "memory_allocated": _statistic(memory.ALLOCATED),
        "memory_reserved": _statistic(memory.RESERVED),
        "max_memory_allocated": _statistic(memory.PEAK_ALLOCATED),
        "max_memory_reserved": _statistic(memory.PEAK_RESERVED),
        "reset_peak_memory_stats": _reset_peaks,
    }
    for module in torch.cuda, torch.cuda.random, torch.cuda.memory, torch.cuda.graphs:
        vars(module).update({name: value for name, value in replaced.items() if name in vars(module)})
    vars(torch._C).update(
        _cuda_getDevice=lib.current,
        _cuda_getCurrentRawStream=lambda gpu: streams.current(gpu).handle,
        _cuda_endAllocateToPool=graphs.leave_pool,
        _cuda_releasePool=graphs.release_pool,
        _host_emptyCache=lambda: None,
    )
    torch.Tensor.record_stream = _record_stream  # type: ignore[assignment]
    torch.UntypedStorage.clone = _clone_storage  # type: ignore[assignment]
    torch.version.cuda = "13.0"
    operators.GENERATORS += [torch.Generator(f"cuda:{gpu}") for gpu in range(SETTINGS.gpus)]
    torch.cuda.default_generators = tuple(operators.GENERATORS)  # type: ignore[assignment]
    with warnings.catch_warnings(action="ignore"):
        _kept.append(operators.install())
    torch.zeros(1).pin_memory()  # PyTorch asks after no pinned memory until it has pinned some itself
    counts.WHOLE_RUN.events.clear()
    atexit.register(counts.report, ("sync", "compile", "rare") if SETTINGS.report else ())
