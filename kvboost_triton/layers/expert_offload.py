"""Experts that live in pinned host memory, and come to a cache of slots on the device when a step chooses them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.layers import moe
from kvboost_triton.layers.streaming import Binding, aligned, bind, laid_out, move_into
from kvboost_triton.moe import Slots, Stack
from kvboost_triton.quantised import OUTPUT_AXES


class Offloaded(NamedTuple):
    """What a layer's experts module needs, to run from the cache."""

    slots: Slots
    layer: int
    host: Tensor  # [experts, bytes]
    up: Stack  # all the slots, read as this layer's
    down: Stack


def stacked(module: Any) -> Binding:
    """The tensors that make up the records. Biases and orders are small, and stay on the device."""
    found = Binding()
    for name in moe.stack_names(module):
        table, fields = (
            (module._modules[name]._buffers, OUTPUT_AXES) if name in module._modules else (module._parameters, [name])
        )
        found += [(table, field, table[field]) for field in fields if table[field] is not None]
    return found


def to_host(module: Any, device: torch.device) -> Tensor:
    """Move a layer's experts into one pinned buffer, with a record for each."""
    loaded = stacked(module)
    count = len(loaded[0][2])
    host = devices.pinned(count * sum(aligned(tensor.nbytes // count) for *_, tensor in loaded), device).view(count, -1)
    if device.type == "cuda" and not host.is_pinned():
        raise RuntimeError(
            "the driver refused to pin host memory for the experts, from where a kernel has to read them. "
            "StreamingConfig(keep_first_k=0) streams whole layers instead"
        )
    move_into(loaded, host)
    return host


def connect(layers: Sequence[tuple[Any, Tensor]], count: int, device: torch.device) -> None:
    """Give these modules, each with its records, a cache of so many slots."""
    slots = Slots.empty(count, max(host.shape[1] for _, host in layers), len(layers), len(layers[0][1]), device)
    for layer, (module, host) in enumerate(layers):
        bind(laid_out(at_rest := stacked(module), slots.records))
        up, down = (moe.stack_of(module, name) for name in moe.stack_names(module))
        module.offloaded = Offloaded(slots, layer, host, up, down)
        bind(at_rest)
