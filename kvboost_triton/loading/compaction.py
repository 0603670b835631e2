"""Moves each decoder layer's weights into one allocation.

PyTorch's allocator puts tensors of a few MiB side by side in larger segments. Repacking and merging free some of
them, and the holes can neither be given back nor hold the KV pool. They add up to 7% of a 3B model.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.layers.linear import merged_linears
from kvboost_triton.layers.parts import layers_of, tensors
from kvboost_triton.layers.streaming import aligned


def compact(model: PreTrainedModel, device: torch.device, shared: Collection[Tensor]) -> None:
    """Compact the weights that are on the device and that the engine does not share with its caller."""
    callers = set(shared)
    for layer in layers_of(model) or ():
        own = [tensor for tensor in _weights_of(layer) if tensor.device == device and tensor not in callers]
        with torch.inference_mode(False), torch.no_grad(), contextlib.suppress(torch.OutOfMemoryError):
            _move_together(own, device)
        devices.release_cached(device)


def _weights_of(layer: nn.Module) -> list[Tensor]:
    return list(dict.fromkeys(tensor for module in (layer, *merged_linears(layer)) for tensor in tensors(module)))


def _move_together(weights: list[Tensor], device: torch.device) -> None:
    """Copy tensors into one new buffer. Those that are views of one storage stay so."""
    by_storage: dict[torch.UntypedStorage, list[Tensor]] = {}
    for weight in weights:
        by_storage.setdefault(weight.untyped_storage(), []).append(weight)
    sizes = [aligned(storage.nbytes()) for storage in by_storage]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    for (storage, views), target in zip(by_storage.items(), buffer.split(sizes), strict=True):
        target[: storage.nbytes()] = buffer.new_empty(0).set_(storage)
        for view in views:
            items = target.view(view.dtype)
            view.data = items.as_strided(view.shape, view.stride(), items.storage_offset() + view.storage_offset())
