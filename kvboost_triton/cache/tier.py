"""What the tiers below the pool have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from kvboost_triton.batch import slots_of
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.device import Event
from kvboost_triton.packing import SINKS, Layout, Packed, Parcel


class Carrier(Protocol):
    """Moves KV between the pool and host memory."""

    layout: Layout
    device: torch.device

    def save(self, parcels: Sequence[Parcel]) -> Event: ...
    def wait(self, event: Event) -> None: ...
    def load(self, parcels: Sequence[Parcel]) -> None: ...


class Tier(Protocol):
    """Keeps packed copies of chunks. It tells its owner of each copy that it loses or gives up by itself."""

    name: str

    def __contains__(self, chunk: Chunk) -> bool: ...

    def put(self, chunk: Chunk) -> None:
        """A chunk is about to leave the pool."""

    def commit(self) -> None:
        """Start the copies for all that was put, before its pages are reused."""

    def read(self, chunks: Sequence[Chunk]) -> list[Packed | None]:
        """None for a copy that turns out to be gone or damaged."""

    def touch(self, chunks: Sequence[Chunk]) -> None: ...

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        """A chunk has left the index. Without `erase`, a tier may keep it for when its parent is back."""


def whole_tokens(chunk: Chunk, layout: Layout) -> int:
    """How many of a chunk's first tokens are not to be quantised: the sinks, and any that have been already."""
    return len(chunk.tokens) if layout.bits == 16 else min(len(chunk.tokens), max(chunk.lossy, SINKS - chunk.start))


def outgoing(chunk: Chunk, packed: Packed, page_size: int) -> Parcel:
    offsets = np.arange(len(chunk.tokens), dtype=np.int32) + chunk.start % page_size
    return Parcel(packed, slots_of(chunk.pages, offsets, page_size), chunk.start, chunk.long_rope)
