"""The threads that the storage tiers hand their work to, and the queue of chunks to write."""

from __future__ import annotations

import concurrent.futures
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvboost_triton import device as devices
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.tier import Carrier, outgoing, whole_tokens
from kvboost_triton.packing import Packed, Parcel
from kvboost_triton.storage.chunkfile import Header

BACKLOG_BYTES = 128 << 20  # the most that waits in host memory for a tier's writer

Write = Callable[[Chunk, Header, NDArray[np.uint8]], bool]  # stores a chunk's KV, and says whether it has


class Background:
    """A thread that runs jobs in order. Unlike an executor's, it still takes them while the program exits."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._jobs.put((future := Future[Any](), job))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while entry := self._jobs.get():
            try:
                entry[0].set_result(entry[1]())
            except Exception as error:
                entry[0].set_exception(error)
            del entry  # it holds the chunk's bytes


class Writing(NamedTuple):
    chunk: Chunk
    size: int
    written: Future[bool]


class WriteBehind:
    """Takes chunks from the pool to a tier's thread: first queued, then staged in host memory, then written."""

    def __init__(self, name: str, model: bytes, carrier: Carrier, page_size: int, write: Write) -> None:
        self.thread = Background(name)
        self.queued: dict[Chunk, None] = {}  # an ordered set of chunks that are still only in the pool
        self.writing: deque[Writing] = deque()
        self._model, self._carrier, self._page_size, self._write = model, carrier, page_size, write
        self._staged: list[tuple[Chunk, Header, Parcel]] = []
        self._backlog = 0

    @property
    def full(self) -> bool:
        return self._backlog >= BACKLOG_BYTES

    def add(self, chunks: Iterable[Chunk]) -> None:
        self.queued.update(dict.fromkeys(chunks))

    def take(self, chunk: Chunk) -> bool:
        """Remove a chunk from the queue. False if it was not there."""
        return self.queued.pop(chunk, True) is None

    def stage(self, chunk: Chunk) -> None:
        """Set host memory aside for a chunk in the pool. Raises RuntimeError if there is none."""
        layout, whole = self._carrier.layout, whole_tokens(chunk, self._carrier.layout)
        kv = devices.briefly_pinned(layout.size(len(chunk.tokens), whole), self._carrier.device)
        parcel = outgoing(chunk, Packed([kv], whole), self._page_size)
        self._staged.append((chunk, Header.of(self._model, chunk, whole), parcel))
        self._backlog += len(kv)

    def commit(self) -> list[Chunk]:
        """Start copying the staged chunks out of the pool, and hand them to the thread. Returns them."""
        staged, self._staged, saved = self._staged, [], Future[devices.Event]()
        try:
            saved.set_result(self._carrier.save([parcel for *_, parcel in staged]) if staged else None)
        except RuntimeError as error:
            saved.set_exception(error)
        for chunk, header, parcel in staged:
            (kv,) = parcel.packed.views
            self.submit(chunk, functools.partial(self._write_once_saved, chunk, header, kv.numpy(), saved), len(kv))
        return [chunk for chunk, *_ in staged]

    def submit(self, chunk: Chunk, job: Callable[[], bool], size: int = 0) -> None:
        """Give the thread a job for a chunk, whose outcome `reap` will report."""
        self.writing.append(Writing(chunk, size, self.thread.submit(job)))

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the oldest write."""
        concurrent.futures.wait([self.writing[0].written] if self.writing else [], seconds)

    def reap(self) -> Iterator[Writing]:
        """Yields the writes that have ended, and frees their share of the backlog."""
        while self.writing and self.writing[0].written.done():
            self._backlog -= self.writing[0].size
            yield self.writing.popleft()

    def _write_once_saved(self, chunk: Chunk, header: Header, kv: NDArray[np.uint8], saved: Future[Any]) -> bool:
        self._carrier.wait(saved.result())
        return self._write(chunk, header, kv)
