"""What the tiers below the pool have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from kvboost_triton.batch import Tokens, slots_of
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.index import ChunkIndex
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
        """Take a copy of a chunk that is about to leave the pool."""

    def commit(self) -> None:
        """Start the copies for all that was put, before its pages are reused."""

    def read(self, chunks: Sequence[Chunk]) -> list[Packed | None]:
        """Each chunk's bytes; None for a copy that turns out to be gone or damaged."""

    def touch(self, chunks: Sequence[Chunk]) -> None: ...

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        """Forget a chunk that has left the index. Without `erase`, a tier may keep it until its parent is back."""


class StorageTier(Tier, Protocol):
    """A tier that outlives the process, and is written in the background."""

    @property
    def busy(self) -> bool:
        """Whether `poll` has chunks left to write."""

    def discover(self, root: bytes, tokens: Tokens, moved: bool, again: bool) -> None:
        """Bring into the index what other engines have stored of a prompt, `moved` text included if that is set."""

    def published(self, chunk: Chunk) -> None:
        """Queue a chunk that has entered the pool for writing."""

    def poll(self, idle: bool) -> None:
        """Take in the finished writes and start more. If the engine is `idle`, wait for one first."""

    def flush(self) -> None: ...
    def erase_all(self) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def close(self) -> None: ...


Lost = Callable[[Chunk], None]  # how a tier tells of a copy that has gone
OpenTiers = Callable[[ChunkIndex, Lost], list[StorageTier]]


def whole_tokens(chunk: Chunk, layout: Layout) -> int:
    """How many of a chunk's first tokens are not to be quantised: the sinks, and any that have been already."""
    return (
        len(chunk.tokens)
        if layout.bits == 16
        else min(len(chunk.tokens), max(chunk.quantised_tokens, SINKS - chunk.start))
    )


def outgoing(chunk: Chunk, packed: Packed, page_size: int) -> Parcel:
    offsets = np.arange(len(chunk.tokens), dtype=np.int32) + chunk.start % page_size
    return Parcel(packed, slots_of(chunk.pages, offsets, page_size), chunk.start, chunk.long_rope)
