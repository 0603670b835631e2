"""Runs steps and probes on the device. Every call that other ranks have to repeat is here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.batch import Ints, PagedBatch
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.layers.lora import Adapter
from kvboost_triton.model import drift, forward, sampling
from kvboost_triton.model.forward import Overflows, PackedModel
from kvboost_triton.model.graphs import Graphs
from kvboost_triton.model.probes import Probe
from kvboost_triton.model.ranks import Ranks, mirrored
from kvboost_triton.model.shared_weights import SharedWeights
from kvboost_triton.model.step import DriftProbe, Inputs, Rows, Step, StepOutput, StepResult

T = TypeVar("T")


class Pending(Generic[T]):
    """Work that has been launched, and whose result is on its way to the host."""

    def __init__(self, tensors: list[Tensor], read: Callable[[list[NDArray[np.float32]]], T]) -> None:
        self._arrays, self._read = devices.download(tensors), read

    def wait(self) -> T:
        return self._read(self._arrays())


class Runner:
    """Owns the model, the pool, the graphs and the link to the other ranks."""

    def __init__(
        self,
        spec: ModelSpec,
        model: PackedModel,
        pool: KVPool,
        max_sequences: int,
        shared: Sequence[Tensor] = (),
        ranks: Ranks | None = None,
    ) -> None:
        self.spec, self.model, self.pool, self.ranks = spec, model, pool, ranks
        self.shared = SharedWeights(shared)
        self.graphs = Graphs(pool, max_sequences, model.embed) if spec.capturable else None

    def launch(self, step: Step) -> Pending[StepResult]:
        """Start the forward pass, the sampling and the copy back. Only the capture of a graph waits for the device."""
        if step.probe:
            output, *marks = self._measure_drift(step.parts[0], step.probe, step.adapter)
        else:
            output, marks = self.forward(step.parts, step.adapter), []
        replayed = self.graphs is not None and self.graphs.replayed and not marks

        def read(arrays: list[NDArray[np.float32]]) -> StepResult:
            stale = np.flatnonzero(arrays.pop()) if marks else None
            return StepResult(arrays[0], sampling.read_choices(arrays[1:], step.draws), replayed, stale)

        return Pending([output.norms, *sampling.choose(output.logits, step.draws), *marks], read)

    def probe(self, probe: Probe, adapter: Adapter | None = None) -> Pending[NDArray[np.float32]]:
        """Start a probe, whose result is a score for each position."""
        return Pending([self._probe(probe, adapter)], lambda arrays: arrays[0])

    @mirrored
    @torch.inference_mode()
    def forward(self, parts: Sequence[Rows], adapter: Adapter | None = None) -> StepOutput:
        """Compute the rows and write their KV to their pages, through a graph if there is one for them."""
        compute = functools.partial(self.compute, adapter)
        if self.graphs:
            if self.shared.were_moved():
                self.graphs.clear()
            if output := self.graphs.step(parts, compute, adapter):
                return output
        return compute(*forward.pack(self.model, self.pool, parts))

    @mirrored
    def copy(self, read: Ints, write: Ints, shifts: Ints | None = None, long_rope: bool = False) -> None:
        self.pool.copy(read, write, shifts, long_rope)

    @mirrored
    def resize(self, pages: int) -> None:
        if self.graphs:
            self.graphs.clear()
        self.pool.resize(pages)

    def drop_adapters(self) -> None:
        """Let go of all that refers to an adapter's weights."""
        self.model.use(None)
        if self.graphs:
            self.graphs.clear()

    def close(self) -> None:
        """Let go of all device and pinned memory now, whoever still refers to this object."""
        ranks, self.ranks = self.ranks, None
        if ranks:
            ranks.close()
        self.drop_adapters()
        self.graphs = None
        self.pool.close()
        del self.model, self.shared
        devices.release_cached(self.spec.device)

    def compute(
        self, adapter: Adapter | None, inputs: Inputs, batch: PagedBatch | None, overflows: Overflows = ()
    ) -> StepOutput:
        """The eager forward pass over rows that are on the device, which is also what a graph captures."""
        self.model.use(adapter)
        return forward.compute(self.model, self.pool, inputs, batch, overflows)

    @mirrored
    def _probe(self, probe: Probe, adapter: Adapter | None) -> Tensor:
        self.model.use(adapter)
        scores = probe.run(self.model, self.pool)
        return self.ranks.total(scores) if self.ranks else scores

    @mirrored
    @torch.inference_mode()
    def _measure_drift(self, rows: Rows, probe: DriftProbe, adapter: Adapter | None) -> tuple[StepOutput, Tensor]:
        self.model.use(adapter)
        return drift.measure(self.model, self.pool, rows, probe, self.ranks.mean if self.ranks else lambda part: part)
