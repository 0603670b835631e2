"""Keeps layers in pinned host memory, and copies each into a ring of device buffers just before it runs."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvboost_triton import device as devices

NUM_BUFFERS = 2
ALIGNMENT = 512  # as the allocator has it, so that a kernel sees no difference

Binding = list[tuple[dict[str, Any], str, Tensor]]  # a module's table of parameters or buffers, a name, and its tensor


class _Layer(NamedTuple):
    host: Tensor  # all its bytes
    on_host: Binding  # its tensors, as views of `host`
    in_buffer: list[Binding]  # and as views of each device buffer


class _Prefetch(NamedTuple):
    """Holds a layer's copy to the device, which may still be under way."""

    layer: int
    slot: int
    copied: devices.Event


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def bind(binding: Binding) -> None:
    """Give modules these tensors."""
    for table, name, tensor in binding:
        table[name] = tensor


def laid_out(loaded: Binding, buffer: Tensor) -> Binding:
    """Return views shaped like these tensors, end to end in a buffer.

    If the buffer has rows, each row holds one item of every tensor.
    """
    binding = Binding()
    start = 0
    for table, name, tensor in loaded:
        shape = tensor.shape[buffer.ndim - 1 :]
        size = shape.numel() * tensor.itemsize
        view = buffer[..., start : start + size].view(tensor.dtype).view(buffer.shape[:-1] + shape)
        binding.append((table, name, nn.Parameter(view, False) if isinstance(tensor, nn.Parameter) else view))
        start += aligned(size)
    return binding


def move_into(loaded: Binding, buffer: Tensor) -> Binding:
    """Copy these tensors into a buffer, and give their modules the copies."""
    moved = laid_out(loaded, buffer)
    for (*_, target), (*_, source) in zip(moved, loaded, strict=True):
        target.copy_(source.detach())
    bind(moved)
    return moved


class Streamer:
    """Copies each layer to a buffer that an earlier one has left. After the last comes the first, for the next step."""

    def __init__(self, buffer_bytes: int, device: torch.device) -> None:
        self.streams = devices.Streams(device)
        self._device = device
        self.slots = [torch.empty(buffer_bytes, dtype=torch.uint8, device=device) for _ in range(NUM_BUFFERS)]
        for slot in self.slots:
            self.streams.share(slot)
        self._layers: list[_Layer] = []
        self._free = deque((slot, self.streams.computed()) for slot in range(NUM_BUFFERS))  # once the event has passed
        self._prefetched: deque[_Prefetch] = deque()
        self._running: _Prefetch | None = None
        self._next = 0

    def adopt(self, layer: nn.Module) -> None:
        """Move the next streamed layer's tensors into one pinned buffer."""
        loaded: Binding = [
            (table, name, tensor)
            for module in layer.modules()
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]

        host = devices.pinned(sum(aligned(tensor.nbytes) for *_, tensor in loaded), self._device)
        on_host = move_into(loaded, host)
        layer.register_forward_pre_hook(functools.partial(self._enter, len(self._layers)))
        layer.register_forward_hook(self._leave, always_call=True)
        self._layers.append(_Layer(host, on_host, [laid_out(loaded, slot) for slot in self.slots]))

    def _enter(self, layer: int, *_: object) -> None:
        # After a pass that was cut short, the layers on their way are the wrong ones. No kernel has seen them.
        while self._prefetched and self._prefetched[0].layer != layer:
            unused = self._prefetched.popleft()
            self._free.append((unused.slot, unused.copied))
        if not self._prefetched:
            self._next = layer
        self._prefetch()
        self._running = self._prefetched.popleft()
        self.streams.compute_waits(self._running.copied)
        bind(self._layers[layer].in_buffer[self._running.slot])

    def _leave(self, *_: object) -> None:
        if self._running:
            bind(self._layers[self._running.layer].on_host)
            self._free.append((self._running.slot, self.streams.computed()))
            self._running = None
            self._prefetch()

    def _prefetch(self) -> None:
        while self._free:
            slot, free = self._free.popleft()
            host = self._layers[self._next].host
            self.streams.copies_wait(free)
            self.streams.copy(self.slots[slot][: len(host)], host)
            self._prefetched.append(_Prefetch(self._next, slot, self.streams.copied()))
            self._next = (self._next + 1) % len(self._layers)
