"""Takes the checksums of a model's tensors, wherever they are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.backend import registry
from kvboost_triton.backend.registry import Ops


def checksums(tensors: Sequence[Tensor], gpu_ops: Ops) -> list[int]:
    """Return each tensor's checksum, which is the same on every device. This waits for the current stream."""
    by_device: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, []).append(index)
    found: dict[int, int] = {}
    for device, indices in by_device.items():
        checksum = (gpu_ops if device.type == "cuda" else registry.load("torch")).checksum
        with devices.using(device):
            found.update(zip(indices, checksum([tensors[index] for index in indices]).tolist(), strict=True))
    return [found[index] for index in range(len(tensors))]


class RepeatedChecksums:
    """Takes the checksums of tensors whose shapes stay the same. It holds on to none of them.

    A model has hundreds, and for a small one their launches would take longer than the kernels. So they are replayed
    as a CUDA graph, for as long as the tensors stay where they are.
    """

    def __init__(self, tensors: Sequence[Tensor], gpu_ops: Ops, graphs_on: torch.device | None) -> None:
        self._ops = gpu_ops
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._replay: Callable[[], None] | None = None
        if graphs_on and all(tensor.device == graphs_on for tensor in tensors):
            with contextlib.suppress(RuntimeError), devices.using(graphs_on), torch.inference_mode():
                self._capture(tensors, graphs_on)

    def __call__(self, tensors: Sequence[Tensor]) -> list[int]:
        if not self._replay or list(map(Tensor.data_ptr, tensors)) != self._addresses:
            return checksums(tensors, self._ops)
        with devices.using(self._sums.device):
            self._replay()
            return self._sums.tolist()

    def _capture(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._sums = torch.empty(len(tensors), dtype=torch.int64, device=device)

        def work() -> None:
            self._sums.copy_(self._ops.checksum(tensors))

        self._replay = devices.Recorder(device).capture(work)
