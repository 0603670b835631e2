"""The description of a ragged batch that the kernels and their reference twins share."""

from __future__ import annotations

import functools
import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]
Tokens: TypeAlias = "array[int]"  # of typecode "i"
SHORT_ROWS = 8  # a sequence of at most so many rows, such as a decode with its draft, attends on the small tile


class Extent(NamedTuple):
    """What the host knows of one sequence, so that nothing has to be read back from the device."""

    start: int  # its rows are [start, stop)
    stop: int
    lowest: int  # the range of its queries' positions, both ends included
    highest: int
    consecutive: bool  # its positions are lowest, lowest + 1, ...
    pages: int
    first_page: int | None  # set where its pages are neighbours in the pool


class Segment(NamedTuple):
    """Neighbouring sequences that attend in one launch."""

    short: bool
    rows: int
    sequences: int
    exact: bool = True  # in a graph the counts are only limits


@dataclass(frozen=True)
class PagedBatch:
    """Queries packed into rows, sequence after sequence.

    The key at position `p` of sequence `s` is in page `page_table[s, p // page_size]`.
    """

    positions: Tensor  # [rows] int32, each query's absolute position
    starts: Tensor  # [sequences + 1] int32, each sequence's first row
    page_table: Tensor  # [sequences, pages] int32
    decodes: int  # how many leading sequences have a single row
    extents: tuple[Extent, ...]
    host_positions: Ints
    segments: tuple[Segment, ...] = field(default=(), kw_only=True)
    bounds: Tensor | None = field(default=None, kw_only=True)  # int32: each segment's first sequence, and the end

    @classmethod
    def build(
        cls,
        positions: Sequence[Sequence[int] | Ints],
        pages: Sequence[Sequence[int] | Ints],
        upload: Callable[[Ints], Tensor] = torch.from_numpy,
        short_rows: int = SHORT_ROWS,
    ) -> PagedBatch:
        """Pack each sequence's query positions and page list. Short sequences are fastest in front."""
        if not positions or len(positions) != len(pages) or not all(len(queries) for queries in positions):
            raise ValueError("a batch needs one page list and at least one query position for each sequence")
        count, rows = len(positions), sum(len(queries) for queries in positions)
        # A power of two, so that the launch grids stay put while the sequences grow.
        width = 1 << (max(len(table_row) for table_row in pages) - 1).bit_length()
        packed = np.zeros(rows + count + 4 + count * width, dtype=np.int32)
        table = packed[rows + count + 4 :].reshape(count, width)
        starts = [0, *itertools.accumulate(map(len, positions))]
        np.concatenate(positions, out=packed[:rows])
        packed[rows : rows + count + 1], table[:] = starts, page_table(pages, width)
        lowest, highest = (
            reduction.reduceat(packed[:rows], starts[:-1]).tolist() for reduction in (np.minimum, np.maximum)
        )
        # How far each sequence's pages go on as neighbours.
        runs = (table == table[:, :1] + np.arange(width, dtype=np.int32)).argmin(1).tolist()  # 0 for all the way
        extents = []
        for index, ((start, stop), table_row) in enumerate(zip(itertools.pairwise(starts), pages, strict=True)):
            consecutive = stop - start == 1 or bool((np.diff(packed[start:stop]) == 1).all())
            first_page = int(table_row[0]) if (runs[index] or width) >= len(table_row) > 0 else None
            extents.append(Extent(start, stop, lowest[index], highest[index], consecutive, len(table_row), first_page))
        decodes = next((index for index, queries in enumerate(positions) if len(queries) > 1), count)
        segments, packed[rows + count + 1 : rows + count + 4] = _segments(starts, short_rows)
        on_device = upload(packed).split([rows, count + 1, 3, count * width])
        tensors = on_device[0], on_device[1], on_device[3].view(count, width)
        return cls(*tensors, decodes, tuple(extents), packed[:rows], segments=segments, bounds=on_device[2])

    @functools.cached_property
    def in_segments(self) -> tuple[tuple[Segment, ...], Tensor]:
        """The segments and their bounds, also of a batch that was made without them."""
        if self.bounds is not None:
            return self.segments, self.bounds
        segments, bounds = _segments([0, *(extent.stop for extent in self.extents)], SHORT_ROWS)
        return segments, self.starts.new_tensor(bounds)

    @functools.cached_property
    def least_page_size(self) -> float:
        """The smallest size of page at which every position lies in its sequence's pages."""
        return max(
            (extent.highest + 1) / extent.pages if extent.pages and extent.lowest >= 0 else math.inf
            for extent in self.extents
        )

    def check(self, q: Tensor, k: Tensor, length: int | None = None, latent: int = 0) -> None:
        """Refuse queries and pages that do not belong with this batch, before a kernel reads out of bounds."""
        check_shapes(q, k, latent, self.extents[-1].stop)
        self.check_positions(k.shape[1], length)

    def check_positions(self, page_size: int, length: int | None) -> None:
        for extent in self.extents if page_size < self.least_page_size else ():
            if extent.lowest < 0 or min(extent.highest + 1, length or 1 << 31) > extent.pages * page_size:
                wrong = extent.lowest if extent.lowest < 0 else extent.highest
                raise ValueError(f"position {wrong} is outside its sequence's {extent.pages} pages")


def _segments(starts: Sequence[int], short_rows: int) -> tuple[tuple[Segment, ...], list[int]]:
    """Cut a batch before its first long sequence. Also returns three bounds."""
    count = len(starts) - 1
    cut = next((at for at in range(count) if starts[at + 1] - starts[at] > short_rows), count)
    both = Segment(True, starts[cut], cut), Segment(False, starts[-1] - starts[cut], count - cut)
    return tuple(segment for segment in both if segment.sequences), [0, cut or count, count]


def check_shapes(q: Tensor, k: Tensor, latent: int, rows: int) -> None:
    width = k.shape[-1] * (2 if latent else 1)
    if q.ndim != 3 or k.ndim != 4 or q.shape[2] != width or q.shape[1] % k.shape[2] or q.dtype != k.dtype:
        raise ValueError(
            "expected q as [rows, heads, head_size] and k as [pages, page_size, kv_heads, head_size], of one dtype "
            f"and with kv_heads dividing heads; got {q.dtype} {list(q.shape)} and {k.dtype} {list(k.shape)}"
        )
    if latent and not k.shape[3] <= latent < width:
        raise ValueError(f"a latent of {latent} has to be at least half of a key of {width}, and less than all")
    if q.shape[0] != rows:
        raise ValueError(f"q has {q.shape[0]} rows, but the batch has {rows} positions")


def check_options(q: Tensor, window: int | None, chunk: int | None, sinks: Tensor | None) -> None:
    if window and chunk:
        raise ValueError("attention has a window or chunks, not both")
    if sinks is not None and (sinks.shape != q.shape[1:2] or not sinks.is_contiguous()):
        raise ValueError(f"expected a contiguous sink for each of {q.shape[1]} heads; got {list(sinks.shape)}")


def oldest_key(position: int, window: int | None, chunk: int | None = None, origin: int = 0) -> int:
    """The first position that a query sees."""
    if chunk:
        return max(0, position - (position + origin) % chunk)
    return max(0, position - window + 1) if window else 0


def page_table(pages: Sequence[Sequence[int] | Ints], width: int) -> Ints:
    table = np.zeros((len(pages), width), dtype=np.int32)
    for row, table_row in zip(table, pages, strict=True):
        row[: len(table_row)] = table_row
    return table


def slots_of(pages: Sequence[int] | Ints, positions: Ints, page_size: int) -> Ints:
    """Where each position lives in a pool seen as one flat row of token slots."""
    table = np.array(pages, dtype=np.int32)
    return table[positions // page_size] * np.int32(page_size) + positions % np.int32(page_size)
