"""The tier on disk. Chunks are written behind the scheduler's back as they are published."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.cache.tier import Carrier, Job, Lost, finished
from kvboost_triton.log import WarnOnce
from kvboost_triton.options import EngineOptions
from kvboost_triton.packing import PackedChunk
from kvboost_triton.storage import chunkfile
from kvboost_triton.storage.chunkfile import Header
from kvboost_triton.storage.disk_catalogue import Catalogue
from kvboost_triton.storage.disk_files import UNFINISHED, Folder
from kvboost_triton.storage.disk_reader import Changes, FolderReader
from kvboost_triton.storage.threads import Background, Wake
from kvboost_triton.storage.writer import WriteBehind, Writing

RETRY_SECONDS = 30  # after a write has failed
MOST_BACKLOG_BYTES = 1 << 30  # past which even a chunk that is leaving the pool is not taken
CHANGES_A_POLL = 128  # files, so that no poll holds up the next step for long
READERS = 2


class DiskTier:
    """A `StorageTier` of one file for each chunk."""

    name = "disk"

    def __init__(
        self, model: bytes, options: EngineOptions, carrier: Carrier, index: ChunkIndex, lost: Lost, wake: Wake
    ) -> None:
        self.folder = Folder(Path(options.disk_cache_dir or "").expanduser().absolute(), options.disk_cache_bytes)
        self._warn_once = WarnOnce()
        self._wake = wake
        self._paused_until = 0.0
        self._files = FolderReader(self.folder, model, carrier.layout, self._warn_once)
        self.catalogue = Catalogue(index, lost, self._files.name_of)
        self._scans: deque[tuple[Future[Changes], Job[None]]] = deque()  # each with what tells that it is entered
        self._scanner = Background("kvboost-scan", wake)
        self._readers = Background("kvboost-read", wake, READERS)
        self._writer = WriteBehind(Background("kvboost-disk", wake), model, carrier, options.block_size, self._write)
        try:
            if self.folder.prepare():
                self._warn_once("unfinished", f"removed {self.folder.path / UNFINISHED}, an interrupted write")
        except OSError as error:
            self._pause(error)
        self._enter(self._files.scan(), math.inf)
        if self._files.holds_only_other_models():
            self._warn_once(
                "model",
                f"{self.folder.path} holds no cache for this model yet: its files are for other weights, "
                "or another config, dtype, kv_cache_bits or chunk_size",
            )
        self.commit()

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self.catalogue

    @property
    def busy(self) -> bool:
        return self._writer.busy or bool(self._scans)

    @property
    def congested(self) -> bool:
        return self._writer.full and bool(self._writer.queued)

    def stats(self) -> dict[str, int]:
        return {"disk_chunks": len(self.catalogue), "disk_bytes": self.folder.ledger()[0]}

    def discover(self, root: bytes, tokens: Tokens, moved: bool) -> Job[None]:
        """Start taking in all that other processes have written or evicted. A scan that has not begun is shared."""
        if not self._scans or self._scans[-1][0].running() or self._scans[-1][0].done():
            scan = self._scanner.submit(self._files.scan)
            self._scans.append((scan, entered := Job[None](scan.seconds)))
            entered.set_running_or_notify_cancel()  # so that none of those who share it can cancel it
        return self._scans[-1][1]

    def read(self, chunks: Sequence[Chunk]) -> Job[list[PackedChunk | None]]:
        """Start reading files. The bytes of one that is still to be written are at hand."""
        at_hand = [self._writer.unwritten.get(chunk) for chunk in chunks]
        on_disk = [chunk for chunk, packed in zip(chunks, at_hand, strict=True) if packed is None]

        def read() -> list[PackedChunk | None]:
            found = iter(self._files.read(on_disk) if on_disk else ())
            return [packed or next(found) for packed in at_hand]

        return self._readers.submit(read) if on_disk else finished(read())

    def lose(self, chunk: Chunk) -> None:
        self._files.known.discard(name := self._files.name_of(chunk))  # another process may put a better one there
        self.catalogue.forget_orphan(name)  # as it is, if its parent was lost first
        self.catalogue.lose(chunk)

    def published(self, chunk: Chunk) -> None:
        """Queue a chunk, after those of its ancestors whose files have been evicted: it is of no use without them."""
        self.catalogue.attach_children(chunk)
        missing = []
        while chunk.resident and chunk not in self and chunk not in self._writer.queued and chunk.parent:
            missing.append(chunk)
            chunk = chunk.parent
        self._writer.add(reversed(missing))

    def poll(self) -> None:
        self._writer.poll(self._written, self.put, self.commit)
        while self._scans and self._scans[0][0].done():
            if not self._enter(self._scans[0][0].result(), CHANGES_A_POLL):
                return self._wake()
            self._scans.popleft()[1].set_result(None)
            self._wake()

    def flush(self) -> Future[None]:
        return self._writer.flush()

    def close(self) -> None:
        for threads in self._scanner, self._readers, self._writer.thread:
            threads.close()

    def put(self, chunk: Chunk) -> None:
        if not self._writer.take(chunk) or not chunk.resident or time.monotonic() < self._paused_until:
            return
        if self._writer.backlog >= MOST_BACKLOG_BYTES:
            self._warn_once("slow", f"the disk cache in {self.folder.path} cannot keep up, so some text is not kept")
            return
        try:
            self._writer.stage(chunk)
        except RuntimeError as error:
            self._pause(error)
        else:
            self.catalogue.add(chunk)

    def commit(self) -> None:
        if names := [self._files.doomed.popleft() for _ in range(len(self._files.doomed))]:
            self._writer.thread.submit(functools.partial(self._remove, lambda: names))
        self._writer.commit()

    def touch(self, chunks: Sequence[Chunk]) -> None:
        """Mark files as used, each later than its children, so that those are evicted first."""
        now = time.time_ns()
        family = dict[Chunk, None]()
        for chunk in chunks:
            while chunk.parent and chunk not in family:
                family[chunk] = None
                chunk.used_ns = now - 1000 * chunk.depth
                chunk = chunk.parent
        self._writer.add(chunk for chunk in family if chunk.resident and chunk not in self)
        if times := {self._files.name_of(chunk): chunk.used_ns for chunk in family if chunk in self}:
            self._writer.thread.submit(functools.partial(self.folder.touch, times))

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        self._writer.take(chunk)
        if chunk in self:
            self.catalogue.drop(chunk, keep=not erase)
            if erase:
                self._files.doomed.append(self._files.name_of(chunk))

    def erase_all(self) -> Future[None]:
        """Start removing every file of this model, also those that are not in the index."""
        self.catalogue.forget_orphans()
        every_file = functools.partial(self.folder.names, self._files.prefix)
        return self._writer.thread.submit(functools.partial(self._remove, every_file))

    def _enter(self, changes: Changes, most: float) -> bool:
        """Take so many changes out of a scan's, and into the catalogue. False if some are left."""
        while changes.gone and (most := most - 1) >= 0:
            name = changes.gone.pop()
            self.catalogue.forget_orphan(name)
            if (chunk := self.catalogue.linked(name)) and not self._is_coming_back(chunk):
                self.catalogue.lose(chunk)
        while changes.new and (most := most - 1) >= 0:
            header = changes.new.pop()
            if self._files.name_of(chunk := header.chunk()) in self._files.known:  # or it has been removed since
                self.catalogue.enter(header, chunk)
        return not (changes.gone or changes.new)

    def _is_coming_back(self, chunk: Chunk) -> bool:
        """Whether a file that a scan has missed is being written again, or has been since."""
        return chunk in self._writer.unwritten or self._files.name_of(chunk) in self._files.known

    def _write(self, chunk: Chunk, header: Header, kv: NDArray[np.uint8]) -> bool:
        if time.monotonic() < self._paused_until:
            return False
        name = self._files.name_of(chunk)
        try:
            if written := self.folder.write(name, chunkfile.encode(header, kv), chunk.used_ns):
                self._files.known.add(name)
            return written
        except OSError as error:
            self._pause(error)
            return False

    def _written(self, write: Writing) -> None:
        if (error := write.written.exception()) and not isinstance(error, torch.OutOfMemoryError):
            self._pause(error)
        if error or not write.written.result():
            self.catalogue.lose(write.chunk)

    def _remove(self, find: Callable[[], list[str]]) -> None:
        try:
            if names := find():
                self.folder.remove(names)
                self._files.known.difference_update(names)
        except OSError as error:
            self._warn_once("write", f"cannot remove files from the disk cache in {self.folder.path}: {error}")

    def _pause(self, error: BaseException) -> None:
        self._paused_until = time.monotonic() + RETRY_SECONDS
        self._warn_once(
            "write", f"cannot write to the disk cache in {self.folder.path}, so new text is not kept there: {error}"
        )
