"""What the tiers below the pool have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol, TypeVar

import numpy as np
import torch

from kvboost_triton.batch import Tokens, slots_of
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.device import Event
from kvboost_triton.packing import SINKS, ChunkTransfer, Layout, PackedChunk

T = TypeVar("T")


class Job(Future[T]):
    """Work that a storage tier has been asked for. `seconds()` is how long the tier has taken over it so far."""

    def __init__(self, seconds: Callable[[], float] = lambda: 0.0) -> None:
        super().__init__()
        self.seconds = seconds


class Carrier(Protocol):
    """Moves KV between the pool and host memory."""

    layout: Layout
    device: torch.device
    identity_held_until: Callable[[float], bool]  # whether KV from before this time may be stored. It may wait

    def save(self, chunk_transfers: Sequence[ChunkTransfer]) -> Event: ...
    def wait(self, event: Event) -> None: ...
    def load(self, chunk_transfers: Sequence[ChunkTransfer]) -> None: ...

    def copy_state(self, slot: int, pages: Sequence[int], *, to_pages: bool) -> None: ...


class Tier(Protocol):
    """Keeps packed copies of chunks. It tells its owner of each copy that it loses or gives up by itself."""

    name: str

    def __contains__(self, chunk: Chunk) -> bool: ...

    def put(self, chunk: Chunk) -> None:
        """Take a copy of a chunk that is about to leave the pool."""

    def commit(self) -> None:
        """Start the copies for all that was put, before its pages are reused."""

    def touch(self, chunks: Sequence[Chunk]) -> None: ...

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        """Forget a chunk that has left the index. Without `erase`, a tier may keep it until its parent is back."""


class StorageTier(Tier, Protocol):
    """A tier that outlives the process. Its threads do whatever could wait, and never touch the index."""

    @property
    def busy(self) -> bool:
        """Whether `poll` has work left."""

    @property
    def congested(self) -> bool:
        """Whether it is behind with writes that it does not want to drop."""

    def discover(self, root: bytes, tokens: Tokens, moved: bool) -> Job[None]:
        """Start bringing into the index what others have stored of a prompt, `moved` text too if that is set."""

    def read(self, chunks: Sequence[Chunk]) -> Job[list[PackedChunk | None]]:
        """Start reading each chunk's bytes. None stands for a copy that is gone or damaged, which is to be lost."""

    def lose(self, chunk: Chunk) -> None: ...

    def published(self, chunk: Chunk) -> None:
        """Queue a chunk that has entered the pool for writing."""

    def poll(self) -> None:
        """Take in what its threads have finished, and give them more."""

    def flush(self) -> Future[None]:
        """Returns what tells when all that has been published so far is written."""

    def erase_all(self) -> Future[None]: ...

    def stats(self) -> dict[str, int]:
        """Its statistics. This one may wait, and is for the caller's thread."""

    def close(self) -> None: ...


Lost = Callable[[Chunk], None]  # how a tier tells of a copy that has gone
OpenTiers = Callable[[ChunkIndex, Lost], list[StorageTier]]


def finished(result: T) -> Job[T]:
    """A job that has needed no waiting."""
    job = Job[T]()
    job.set_result(result)
    return job


def stored_tokens(chunk: Chunk, layout: Layout) -> int:
    """For how many tokens a chunk takes room."""
    return layout.state_rows if chunk.is_snapshot else len(chunk.tokens)


def whole_tokens(chunk: Chunk, layout: Layout) -> int:
    """How many of those are not to be quantised: a snapshot's, the sinks, and any that have been already."""
    if layout.bits == 16 or chunk.is_snapshot:
        return stored_tokens(chunk, layout)
    return min(len(chunk.tokens), max(chunk.quantised_tokens, SINKS - chunk.start))


def packed_size(chunk: Chunk, layout: Layout) -> int:
    return layout.size(stored_tokens(chunk, layout), whole_tokens(chunk, layout))


def outgoing(chunk: Chunk, packed: PackedChunk, page_size: int) -> ChunkTransfer:
    count = 0 if not chunk.pages else packed.unquantised_tokens if chunk.is_snapshot else len(chunk.tokens)
    slots = slots_of(chunk.pages, np.arange(count, dtype=np.int32) + chunk.start % page_size, page_size)
    return ChunkTransfer(packed, slots, chunk.start, chunk.long_rope, state_slot=chunk.state_slot)
