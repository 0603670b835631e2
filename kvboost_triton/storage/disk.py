"""The tier on disk. Chunks are written behind the scheduler's back as they are published."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.cache.tier import Carrier, Lost
from kvboost_triton.complaints import Complaints
from kvboost_triton.options import EngineOptions
from kvboost_triton.packing import Packed
from kvboost_triton.storage import chunkfile
from kvboost_triton.storage.chunkfile import Header
from kvboost_triton.storage.disk_catalogue import Catalogue
from kvboost_triton.storage.disk_folder import UNFINISHED, Folder
from kvboost_triton.storage.writer import WriteBehind

RETRY_SECONDS = 30  # after a write has failed


class DiskTier:
    """A `StorageTier` of one file for each chunk. When its backlog is full, a chunk that leaves the pool waits."""

    name = "disk"

    def __init__(self, model: bytes, options: EngineOptions, carrier: Carrier, index: ChunkIndex, lost: Lost) -> None:
        self.folder = Folder(Path(options.disk_cache_dir or "").expanduser().absolute(), options.disk_cache_bytes)
        self._complain = Complaints()
        self._removals: deque[tuple[list[str], Future[None]]] = deque()
        self._paused_until = 0.0
        try:
            if self.folder.prepare():
                self._complain("unfinished", f"removed {self.folder.path / UNFINISHED}, an interrupted write")
        except OSError as error:
            self._pause(error)
        self.catalogue = Catalogue(self.folder, model, carrier.layout, index, lost, self._complain)
        self._writer = WriteBehind("kvboost-disk", model, carrier, options.block_size, self._write)
        self._remove_doomed()

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self.catalogue

    @property
    def busy(self) -> bool:
        return bool(self._writer.queued)

    def stats(self) -> dict[str, int]:
        return {"disk_chunks": len(self.catalogue), "disk_bytes": self.folder.ledger()[0]}

    def published(self, chunk: Chunk) -> None:
        """Queue a chunk, after those of its ancestors whose files have been evicted: it is of no use without them."""
        self.catalogue.attach_children(chunk)
        missing = []
        while chunk.pages and chunk not in self and chunk not in self._writer.queued and chunk.parent:
            missing.append(chunk)
            chunk = chunk.parent
        self._writer.add(reversed(missing))

    def discover(self, root: bytes, tokens: Tokens, moved: bool, again: bool) -> None:
        """Take in all that other processes have written, and let go of what has been evicted."""
        self._remove_doomed()
        self._reap()
        coming = {self.catalogue.name_of(write.chunk) for write in self._writer.writing}
        self.catalogue.refresh(coming, going={name for names, _ in self._removals for name in names})
        self._remove_doomed()

    def poll(self, idle: bool) -> None:
        if idle and self.busy:
            self._writer.wait()
        self._reap()
        while self._writer.queued and not self._writer.full:
            self.put(next(iter(self._writer.queued)))
        self.commit()

    def flush(self) -> None:
        while self._writer.queued or self._writer.writing:
            self._wait()
            self.poll(idle=False)
        self._remove_doomed()
        self._writer.thread.submit(lambda: None).result()
        self._reap()

    def close(self) -> None:
        self._writer.thread.close()

    def put(self, chunk: Chunk) -> None:
        if not self._writer.take(chunk) or not chunk.pages or time.monotonic() < self._paused_until:
            return
        if self._writer.full:
            self.commit()
            while self._writer.full:
                self._wait()
            if not chunk.pages:  # it went with an ancestor whose write failed
                return
        try:
            self._writer.stage(chunk)
        except RuntimeError as error:
            self._pause(error)
        else:
            self.catalogue.add(chunk)

    def commit(self) -> None:
        self._remove_doomed()
        self._writer.commit()

    def read(self, chunks: Sequence[Chunk]) -> list[Packed | None]:
        wanted = set(chunks)
        while any(write.chunk in wanted for write in self._writer.writing):
            self._wait()
        found = self.catalogue.read(chunks)
        self._remove_doomed()
        return found

    def touch(self, chunks: Sequence[Chunk]) -> None:
        """Mark files as used, each later than its children, so that those are evicted first."""
        now, family = time.time_ns(), dict[Chunk, None]()
        for chunk in chunks:
            while chunk.parent and chunk not in family:
                family[chunk], chunk.used_ns = None, now - 1000 * chunk.depth
                chunk = chunk.parent
        self._writer.add(chunk for chunk in family if chunk.pages and chunk not in self)
        if times := {self.catalogue.name_of(chunk): chunk.used_ns for chunk in family if chunk in self}:
            self._writer.thread.submit(functools.partial(self.folder.touch, times))

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        self._writer.take(chunk)
        if chunk in self:
            self.catalogue.drop(chunk, keep=not erase)
            if erase:
                self.catalogue.doomed.append(self.catalogue.name_of(chunk))

    def erase_all(self) -> None:
        """Remove every file of this model, also those that are not in the index."""
        self.flush()
        self.catalogue.doom_all()
        self.flush()

    def _remove_doomed(self) -> None:
        names, self.catalogue.doomed = self.catalogue.doomed, []
        if names:
            self._removals.append((names, self._writer.thread.submit(functools.partial(self.folder.remove, names))))

    def _write(self, chunk: Chunk, header: Header, kv: NDArray[np.uint8]) -> bool:
        if time.monotonic() < self._paused_until:
            return False
        try:
            return self.folder.write(self.catalogue.name_of(chunk), chunkfile.encode(header, kv), chunk.used_ns)
        except OSError as error:
            self._pause(error)
            return False

    def _wait(self) -> None:
        self._writer.wait()
        self._reap()

    def _reap(self) -> None:
        while self._removals and self._removals[0][1].done():
            if error := self._removals.popleft()[1].exception():
                self._complain("write", f"cannot remove files from the disk cache in {self.folder.path}: {error}")
        for chunk, _, written in self._writer.reap():
            if (error := written.exception()) and not isinstance(error, torch.OutOfMemoryError):
                self._pause(error)
            if error or not written.result():
                self.catalogue.lose(chunk)

    def _pause(self, error: BaseException) -> None:
        self._paused_until = time.monotonic() + RETRY_SECONDS
        self._complain(
            "write", f"cannot write to the disk cache in {self.folder.path}, so new text is not kept there: {error}"
        )
