"""Short steps as CUDA graphs. A step is padded to a bucket, whose graph is captured the first time that it is met."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.batch import Extent, Ints, PagedBatch, page_table
from kvboost_triton.complaints import Complaints
from kvboost_triton.kv.pool import FramedBatch, KVPool
from kvboost_triton.layers import experts
from kvboost_triton.model.step import Inputs, Rows, StepOutput, flatten
from kvboost_triton.options import EngineOptions

ROWS = 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256  # past these, a step's arithmetic hides its launches
COUNTS = 1, 4, 16, 64, 256  # of sequences and of logits: few, since padding them costs little
FEWEST_RAGGED_ROWS = 8
TRIES = 3  # a capture can fail by chance: for want of memory, or because another thread waits for the device

Compute = Callable[[Inputs, PagedBatch], StepOutput]
Embed = Callable[[Ints], Tensor]  # looks tokens up on the host, and sends their rows to the device


class Bucket(NamedTuple):
    rows: int
    sequences: int
    keep: int
    decodes: int  # all of the sequences, or none
    adapter: object = None  # a graph has the addresses of its weights


def _up(count: int, sizes: Sequence[int]) -> int:
    return next(size for size in sizes if size >= count)


def padded_count(count: int) -> int:
    """The most sequences or logits that a graph has for a step with so many."""
    return _up(min(count, COUNTS[-1]), COUNTS)


def obstacle(model: PreTrainedModel, options: EngineOptions) -> str | None:
    """What in the options or the model rules graphs out, on any card; None if nothing does."""
    if not options.cuda_graphs:
        return "cuda_graphs is off"
    if options.backend == "torch":
        return "they need the Triton kernels"
    if options.tensor_parallel:
        return "under tensor_parallel, a capture that failed on one rank would leave the others waiting"
    cause = experts.obstacle(model)
    return cause and f"transformers' own experts take decisions on the host, and {cause}"


def bucket_of(parts: Sequence[Rows], adapter: object = None) -> Bucket | None:
    rows = sum(len(part.tokens) for part in parts)
    if rows > ROWS[-1] or any(part.overflow for part in parts):
        return None
    if rows == len(parts):
        size = _up(rows, ROWS)
        return Bucket(size, size, size, size, adapter)
    rows = _up(max(rows, FEWEST_RAGGED_ROWS), ROWS)
    sequences, keep = (min(_up(n, COUNTS), rows) for n in (len(parts), sum(part.wants_logits for part in parts)))
    return Bucket(rows, sequences + 1, keep, 0, adapter)  # one more sequence, for the padding rows


class Graphs:
    """One graph for each bucket. All share their inputs, outputs and memory pool, so any may follow any other."""

    def __init__(self, pool: KVPool, max_sequences: int, embed: Embed | None = None) -> None:
        spec, page_size = pool.spec, pool.page_size
        self.replayed = False  # the latest step
        self._pool, self._device, self._embed = pool, spec.device, embed
        tables = 2 if any(layer.reach for layer in spec.layers) else 1  # of pages, and of frames
        size = tables, padded_count(max_sequences) + 1, -(-spec.context_length // page_size)
        with torch.inference_mode(False):
            self._flat = torch.zeros(7 * ROWS[-1] + 2, dtype=torch.int32, device=spec.device)
            self._tables = self._flat.new_zeros(size)
            self._embedded = embed(np.zeros(ROWS[-1], dtype=np.int32)) if embed else None
        self._out: StepOutput | None = None
        self._failures, self._complain = 0, Complaints()
        self.clear()

    def clear(self) -> None:
        """Drop every graph, as is needed before anything that they point to goes."""
        self._graphs: dict[Bucket, tuple[Callable[[], None], StepOutput]] = {}  # each with where it writes
        self._recorder: devices.Recorder | None = None

    def step(self, parts: Sequence[Rows], compute: Compute, adapter: object = None) -> StepOutput | None:
        """Replay or capture the step's graph. Returns None for a step that has to run eagerly."""
        bucket = None if self._failures >= TRIES else bucket_of(parts, adapter)
        self.replayed = bucket in self._graphs
        if bucket is None or bucket.sequences > self._tables.shape[1]:
            return None
        self.load(parts, bucket)
        rows, keep = sum(len(part.tokens) for part in parts), sum(part.wants_logits for part in parts)
        if self.replayed:
            return self._run(bucket, rows, keep)
        logits, norms = compute(*self.views(bucket))  # which also compiles and allocates what a capture may not
        eager = StepOutput(logits[:keep], norms[:rows])
        try:
            self._capture(bucket, compute, logits)
            for replayed, expected in zip(self._run(bucket, rows, keep), eager, strict=True):
                if not torch.allclose(replayed, expected, rtol=1e-2, atol=1e-2, equal_nan=True):
                    raise RuntimeError("a replay differs from the step that was captured")
        except Exception as error:  # the model's own code may do anything that a capture forbids
            self._note_failure(error)
            return None  # a wrong replay may have written wrong KV, which the eager step now replaces
        return eager

    def load(self, parts: Sequence[Rows], bucket: Bucket) -> None:
        """Fill the graphs' inputs. Padding rows stand at position 0 of the first sequence, and write nothing."""
        flat = flatten(parts, self._pool.page_size, bucket.rows, bucket.keep)
        if bucket.decodes:
            starts = np.arange(bucket.sequences + 1, dtype=np.int32)
        else:
            starts = np.full(bucket.sequences + 1, bucket.rows, dtype=np.int32)
            starts[: len(parts) + 1] = np.cumsum([0, *(len(part.tokens) for part in parts)])
        pages = [part.pages for part in parts] + [parts[0].pages[:1]] * (bucket.sequences - len(parts))
        tables, pieces = page_table(pages, max(map(len, pages)))[None], [flat, starts]
        if self._pool.split:
            tables = np.concatenate([tables, self._pool.frames_of(tables)])
            pieces.append(self._pool.frame_slots(flat[3 * bucket.rows : 4 * bucket.rows]))
        sent = devices.upload(np.concatenate([*pieces, tables.ravel()]), self._device)
        self._flat[: len(sent) - tables.size] = sent[: -tables.size]
        self._tables[tuple(map(slice, tables.shape))] = sent[-tables.size :].view(tables.shape)
        if self._embed and self._embedded is not None:
            self._embedded[: bucket.rows] = self._embed(flat[: bucket.rows])

    def views(self, bucket: Bucket) -> tuple[Inputs, PagedBatch]:
        """The part of the graphs' inputs that a bucket's graph reads."""
        sizes = [4 * bucket.rows + bucket.keep, bucket.sequences + 1, bucket.rows]
        flat, starts, frame_slots = self._flat[: sum(sizes)].split(sizes)
        inputs = Inputs.of(flat, bucket.rows, None if self._embedded is None else self._embedded[: bucket.rows])
        # The launchers learn nothing from the host but the numbers of rows and sequences.
        extents = (Extent(0, bucket.rows, 0, 0, False, 1, None),) * bucket.sequences
        batch, *framed = (
            PagedBatch(inputs.positions, starts, table[: bucket.sequences], bucket.decodes, extents, np.zeros(0, "i"))
            for table in self._tables
        )
        if self._pool.split:
            batch = FramedBatch(**vars(batch), framed=framed[0], frame_slots=frame_slots)
        return inputs, batch

    def _capture(self, bucket: Bucket, compute: Compute, logits: Tensor) -> None:
        if self._out is None or len(self._out.logits) < bucket.keep:  # the graphs so far hold on to the smaller one
            size = _up(bucket.keep, COUNTS), logits.shape[1]
            self._out = StepOutput(logits.new_empty(size), logits.new_empty(ROWS[-1], dtype=torch.float32))
        self._recorder = self._recorder or devices.Recorder(self._device)
        out, views = self._out, self.views(bucket)

        def work() -> None:
            for target, source in zip(out, compute(*views), strict=True):
                target[: len(source)] = source

        self._graphs[bucket] = self._recorder.capture(work), out
        for buffer in out:
            buffer.fill_(torch.nan)

    def _run(self, bucket: Bucket, rows: int, keep: int) -> StepOutput:
        replay, (logits, norms) = self._graphs[bucket]
        replay()
        return StepOutput(logits[:keep].clone(), norms[:rows].clone())

    def _note_failure(self, error: Exception) -> None:
        self._failures, self._out = self._failures + 1, None
        self.clear()
        cause = f"{type(error).__name__}: {error}"
        self._complain("graphs", f"a capture failed, and after {TRIES} the engine runs without CUDA graphs: {cause}")
