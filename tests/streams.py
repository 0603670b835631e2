"""A stand-in for a card's copy stream, which is as unhelpful as its events allow."""

import dataclasses
import sys
import threading
from collections import deque
from pathlib import Path

import torch

from bench.inside import Inside
from kvboost_triton import device as devices


class SimulatedStreams:
    """Each copy really runs as late as it may: when somebody waits for it.

    It could also have run as early as its own waits allow. If a kernel that uses its memory
    would not have been done by then, that is noted in `races`.
    """

    def __init__(self, ignored=None):
        self.sites, self.races, self.queued = set(), [], deque()
        self._ignored = ignored  # the file and line of a wait to leave out
        self.copies = self._kernels = self._awaited_kernels = 0
        self._last_kernel = {}  # by the memory that it used
        self._lock = threading.Lock()

    def note(self, tensors):
        """A kernel uses these."""
        self._kernels += 1
        self._last_kernel.update(dict.fromkeys(map(_memory, tensors), self._kernels))

    def watch(self, ops):
        def noting(kernel):
            def launch(*args, **options):
                self.note(filter(torch.is_tensor, args))
                return kernel(*args, **options)

            return launch

        return dataclasses.replace(ops, **{name: noting(op) for name, op in vars(ops).items() if callable(op)})

    def copy(self, target, source):
        on_device = next(tensor for tensor in (target, source) if _memory(tensor) in self.buffers)
        if self._last_kernel.get(_memory(on_device), 0) > self._awaited_kernels:
            self.races.append("a copy may overtake a kernel that uses its buffer")
        self.copies += 1
        self.queued.append((self.copies, target, source))

    def copied(self):
        return "copies", self.copies

    def computed(self):
        return "kernels", self._kernels

    def copies_wait(self, event):
        if self._heeded() and isinstance(event, tuple) and event[0] == "kernels":
            self._awaited_kernels = max(self._awaited_kernels, event[1])

    def compute_waits(self, event):
        if self._heeded() and isinstance(event, tuple) and event[0] == "copies":
            with self._lock, torch.inference_mode():
                while self.queued and self.queued[0][0] <= event[1]:
                    _, target, source = self.queued.popleft()
                    target.copy_(source)

    host_waits = compute_waits

    def _heeded(self):
        caller = sys._getframe(2)
        self.sites.add(site := (Path(caller.f_code.co_filename).name, caller.f_lineno))
        return site != self._ignored


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def simulate(engine, ignored=None):
    """Put an engine that has done nothing yet on a simulated stream."""
    streams, inside = SimulatedStreams(ignored), Inside(engine)
    devices.synchronize(engine.device)  # so the real stream's events have all passed
    streams.buffers = set(map(_memory, inside.staging_buffers))
    inside.pool.staging.streams, inside.pool.ops = streams, streams.watch(inside.pool.ops)
    if inside.streamer:
        inside.streamer.streams = streams
        streams.buffers |= set(map(_memory, inside.streamer.slots))
        for module in inside.module.modules():
            module.register_forward_pre_hook(
                lambda module, args: streams.note([*module.parameters(False), *module.buffers(False)])
            )
    return streams


def overlap_steps(monkeypatch):
    """Make each step's result arrive as late as it may: when the host waits for it."""
    monkeypatch.setattr(devices.Download, "under_way", True)
