"""Short steps as CUDA graphs. A step is padded to a bucket, whose graph is captured ahead or at its first use."""

from __future__ import annotations

import dataclasses
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.batch import SHORT_ROWS, Extent, Ints, PagedBatch, Segment, page_table
from kvboost_triton.kv.pool import KVPool, WindowedBatch
from kvboost_triton.layers import moe
from kvboost_triton.log import WarnOnce
from kvboost_triton.model.step import COLUMNS, Inputs, ScheduledSequence, StepOutput, flatten, is_adapted
from kvboost_triton.options import EngineOptions
from kvboost_triton.recurrence import StateBatch

DECODE_ROWS = 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256
RAGGED_ROWS = 16, 32, 64, 128, 192, 256, 384, 512  # past these, a step's arithmetic hides its launches
MOST_ROWS = RAGGED_ROWS[-1]
FEW_LOGITS = 32  # up to so many rows, the head's time is that of reading its weights
# A capture can fail by chance: for want of memory, or because another thread waits for the device. Its bucket then
# runs eagerly for a number of steps, which doubles with each failure in a row.
FIRST_PAUSE = 4
LONGEST_PAUSE = 1024

Compute = Callable[[Inputs, PagedBatch], StepOutput]
Embed = Callable[[Ints], Tensor]  # looks tokens up on the host, and sends their rows to the device


class Bucket(NamedTuple):
    rows: int
    keep: int
    ragged: bool  # or else each sequence has one row
    adapted: bool = False


class Limits(NamedTuple):
    """The most that an engine's steps have, and so the buckets that it needs."""

    sequences: int
    logits: int

    @classmethod
    def of(cls, options: EngineOptions) -> Limits:
        drafted = options.speculative_config.draft_k if options.speculative_config else 0
        return cls(min(options.max_batch_size, MOST_ROWS), min(options.max_batch_size * (1 + drafted), MOST_ROWS))

    def buckets(self, adapted: bool = False) -> list[Bucket]:
        """In the order in which a step tries them."""
        fewer = [0, *DECODE_ROWS]
        decodes = [rows for rows, before in zip(DECODE_ROWS, fewer, strict=False) if before < self.sequences]
        ragged = {(rows, min(rows, keep, self.logits)) for rows in RAGGED_ROWS for keep in (FEW_LOGITS, rows)}
        return [
            *(Bucket(rows, rows, False, adapted) for rows in decodes),
            *(Bucket(rows, keep, True, adapted) for rows, keep in sorted(ragged)),
        ]

    @property
    def padded_logits(self) -> int:
        return max(bucket.keep for bucket in self.buckets())


def obstacle(model: PreTrainedModel, options: EngineOptions) -> str | None:
    """What in the options or the model rules graphs out, on any card; None if nothing does."""
    if not options.cuda_graphs:
        return "cuda_graphs is off"
    if options.backend == "torch":
        return "they need the Triton kernels"
    if options.tensor_parallel:
        return "under tensor_parallel, a capture that failed on one rank would leave the others waiting"
    cause = moe.obstacle(model)
    return cause and f"transformers' own experts take decisions on the host, and {cause}"


class Graphs:
    """One graph for each bucket. All share their inputs, outputs and memory pool, so any may follow any other."""

    def __init__(
        self, pool: KVPool, limits: Limits, adapters: Mapping[str | None, int], embed: Embed | None = None
    ) -> None:
        spec = pool.spec
        page_size = pool.page_size
        self.replayed = False  # the latest step
        self.buckets = {adapted: limits.buckets(adapted) for adapted in (False, True)}
        self._pool = pool
        self._limits = limits
        self._device = spec.device
        self._embed = embed
        self._adapters = adapters
        tables = 2 if any(layer.reach for layer in spec.layers) else 1  # of pages, and of frames
        with torch.inference_mode(False):
            self._flat = torch.zeros((COLUMNS + 3) * MOST_ROWS + 4, dtype=torch.int32, device=spec.device)
            self._tables = self._flat.new_zeros((tables, limits.sequences, -(-spec.context_length // page_size)))
            self._states = self._flat.new_zeros(7 * MOST_ROWS) if spec.states else None
            self._embedded = embed(np.zeros(MOST_ROWS, dtype=np.int32)) if embed else None
        self._out: StepOutput | None = None
        self._recorder: devices.Recorder | None = None
        self._pauses: dict[Bucket, int] = {}  # the latest of each bucket whose capture has failed
        self._eager_steps: Counter[Bucket] = Counter()  # what is left of them
        self._warn_once = WarnOnce()
        self._views = {bucket: self._view(bucket) for buckets in self.buckets.values() for bucket in buckets}
        self.clear()

    def clear(self) -> None:
        """Drop every graph, as is needed before anything that they point to goes."""
        self._graphs: dict[Bucket, Callable[[], None]] = {}
        self._out = None
        if self._recorder:
            self._recorder.renew_pool()

    def drop_adapted(self) -> None:
        self._drop([bucket for bucket in self._graphs if bucket.adapted])

    def _drop(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            self._graphs.pop(bucket, None)
        if not self._graphs:  # a pool does not outlive its last graph
            self.clear()

    def bucket_of(self, parts: Sequence[ScheduledSequence]) -> Bucket | None:
        if len(parts) > self._limits.sequences or any(part.overflow or part.scored for part in parts):
            return None
        rows = sum(len(part.tokens) for part in parts)
        keep = sum(part.wants_logits for part in parts)
        for bucket in self.buckets[is_adapted(parts)]:
            if rows <= bucket.rows and keep <= bucket.keep and (bucket.ragged or rows == len(parts)):
                return bucket
        return None

    def step(
        self,
        parts: Sequence[ScheduledSequence],
        compute: Compute,
        drawn: Tensor | None = None,
        bucket: Bucket | None = None,
    ) -> StepOutput | None:
        """Replay or capture the step's graph, whose output lasts until the next. None if it has to run eagerly."""
        bucket = bucket or self.bucket_of(parts)
        self.replayed = bucket in self._graphs
        if bucket is None:
            return None
        if self._eager_steps[bucket]:
            self._eager_steps[bucket] -= 1
            return None
        self.load(parts, bucket)
        self._views[bucket][0].feed(parts, drawn)
        rows = sum(len(part.tokens) for part in parts)
        keep = sum(part.wants_logits for part in parts)
        if self.replayed:
            return self._run(bucket, rows, keep)
        logits, norms = compute(*self.views(bucket))  # which also compiles and allocates what a capture may not
        eager = StepOutput(logits[:keep], norms[:rows])
        try:
            self._capture(bucket, compute, eager)
        except Exception as error:  # the model's own code may do anything that a capture forbids
            self._pause(bucket, error)
            return None  # a wrong replay may have written wrong KV, which the eager step now replaces
        self._pauses.pop(bucket, None)
        return eager

    def try_capture(self, parts: Sequence[ScheduledSequence], compute: Compute) -> str | None:
        """Capture a step and drop its graph again. Returns why the model cannot be captured, if it cannot."""
        bucket = self.bucket_of(parts)
        assert bucket
        self.load(parts, bucket)
        logits, norms = compute(*self.views(bucket))
        eager = StepOutput(logits[:1], norms[: len(parts[0].tokens)])
        cause = None
        for _ in range(2):  # so that another thread's wait for the device is not held against the model
            try:
                self._capture(bucket, compute, eager)
                return None
            except Exception as error:
                if devices.is_out_of_memory(error):  # which may pass, so each step gets its own try
                    return None
                cause = f"a trial capture failed with {_describe(error)}"
            finally:
                self.clear()
        return cause

    def load(self, parts: Sequence[ScheduledSequence], bucket: Bucket) -> None:
        """Fill the graphs' inputs. Padding rows belong to no sequence, so they read and write no page."""
        flat = flatten(parts, self._pool.page_size, self._adapters, bucket.rows, bucket.keep)
        counts = [len(part.tokens) for part in parts]
        starts = np.full(self._sequences(bucket) + 1, sum(counts), dtype=np.int32)
        starts[: len(parts)] = np.cumsum([0, *counts[:-1]])
        short = next((index for index, count in enumerate(counts) if count > SHORT_ROWS), len(parts))
        short = min(short, int(starts.searchsorted(self._short_rows(bucket), "right")) - 1)
        pages = [part.pages for part in parts]
        tables = page_table(pages, max(map(len, pages)))[None]
        pieces = [flat, starts, np.array([0, short, len(parts)], "i")]
        if self._pool.window_pages:
            tables = np.concatenate([tables, self._pool.window_pages.page_table(tables)])
            pieces.append(self._pool.window_pages.slots(flat[3 * bucket.rows : 4 * bucket.rows]))
        sent = devices.upload(np.concatenate([*pieces, tables.ravel()]), self._device)
        self._flat[: len(sent) - tables.size] = sent[: -tables.size]
        self._tables[tuple(map(slice, tables.shape))] = sent[-tables.size :].view(tables.shape)
        if self._states is not None:
            table = StateBatch.flatten(counts, [part.state for part in parts], *self._state_sizes(bucket))
            self._states[: len(table)] = devices.upload(table, self._device)
        if self._embed and self._embedded is not None:
            self._embedded[: bucket.rows] = self._embed(flat[: bucket.rows])

    def views(self, bucket: Bucket) -> tuple[Inputs, PagedBatch]:
        """The part of the graphs' inputs that a bucket's graph reads."""
        inputs, (batch, *framed), window_slots = self._views[bucket]
        if self._pool.window_pages:
            fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
            batch = WindowedBatch(**fields, window_batch=framed[0], window_slots=window_slots)
        return inputs, batch

    def _sequences(self, bucket: Bucket) -> int:
        return min(bucket.rows, self._limits.sequences)

    def _short_rows(self, bucket: Bucket) -> int:
        """The most rows on the small tile: all decodes and drafts, and a short prompt."""
        return min(bucket.rows, self._limits.logits + SHORT_ROWS)

    def _state_sizes(self, bucket: Bucket) -> tuple[int, int, int]:
        """The most rows, short sequences and long ones."""
        count = self._sequences(bucket)
        return bucket.rows, count, min(count, bucket.rows // (SHORT_ROWS + 1)) if bucket.ragged else 0

    def _view(self, bucket: Bucket) -> tuple[Inputs, list[PagedBatch], Tensor]:
        rows = bucket.rows
        count = self._sequences(bucket)
        sizes = [COLUMNS * rows + bucket.keep, count + 1, 3, rows]
        flat, starts, bounds, window_slots = self._flat[: sum(sizes)].split(sizes)
        inputs = Inputs.of(flat, rows, None if self._embedded is None else self._embedded[:rows], bucket.adapted)
        if self._states is not None:
            _, short, long = self._state_sizes(bucket)
            inputs = inputs._replace(
                states=StateBatch.of(self._states[: 3 * rows + 2 * (short + long)], rows, short, long)
            )
        # The launchers learn nothing from the host but these limits.
        segments: tuple[Segment, ...] = (Segment(True, count, count),)
        if bucket.ragged:
            segments = Segment(True, self._short_rows(bucket), count, False), Segment(False, rows, count, False)
        unknown = 0, (Extent(0, rows, 0, 0, False, 1, None),), np.zeros(0, "i")
        batches = [
            PagedBatch(inputs.positions, starts, table[:count], *unknown, segments=segments, bounds=bounds)
            for table in self._tables
        ]
        return inputs, batches, window_slots

    def _capture(self, bucket: Bucket, compute: Compute, eager: StepOutput) -> None:
        """Capture the loaded step, and raise unless a replay gives what it gave eagerly."""
        if self._out is None:
            logits = eager.logits.new_empty((self._limits.padded_logits, eager.logits.shape[1]))
            self._out = StepOutput(logits, eager.norms.new_empty(MOST_ROWS))
        self._recorder = self._recorder or devices.Recorder(self._device)
        out = self._out
        views = self.views(bucket)

        def work() -> None:
            for target, source in zip(out, compute(*views), strict=True):
                target[: len(source)] = source

        self._graphs[bucket] = self._recorder.capture(work)
        for buffer in out:
            buffer.fill_(torch.nan)
        for replayed, expected in zip(self._run(bucket, len(eager.norms), len(eager.logits)), eager, strict=True):
            if not torch.allclose(replayed, expected, rtol=1e-2, atol=1e-2, equal_nan=True):
                raise RuntimeError("a replay differs from the step that was captured")

    def _run(self, bucket: Bucket, rows: int, keep: int) -> StepOutput:
        assert self._out
        self._graphs[bucket]()
        return StepOutput(self._out.logits[:keep], self._out.norms[:rows])

    def _pause(self, bucket: Bucket, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold the graph, and so its memory
        self._drop([bucket])
        self._pauses[bucket] = min(2 * self._pauses.get(bucket, FIRST_PAUSE // 2), LONGEST_PAUSE)
        self._eager_steps[bucket] = self._pauses[bucket]
        self._warn_once(
            "graphs",
            f"a capture failed, so some steps run without CUDA graphs until it is tried again: {_describe(error)}",
        )


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
