"""The tier on disk. Chunks are written behind the scheduler's back as they are published."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

import torch

from kvboost_triton import device as devices
from kvboost_triton.cache.chunk import Chunk
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.cache.tier import Carrier, outgoing, whole_tokens
from kvboost_triton.complaints import Complaints
from kvboost_triton.options import EngineOptions
from kvboost_triton.packing import Packed, Parcel
from kvboost_triton.storage import chunkfile
from kvboost_triton.storage.chunkfile import Header
from kvboost_triton.storage.disk_catalogue import Catalogue
from kvboost_triton.storage.disk_folder import UNFINISHED, Folder
from kvboost_triton.storage.writer import Background

BACKLOG_BYTES = 128 << 20  # the most that waits in host memory for the writer
RETRY_SECONDS = 30  # after a write has failed


class DiskTier:
    name = "disk"

    def __init__(
        self, model: bytes, options: EngineOptions, carrier: Carrier, index: ChunkIndex, lost: Callable[[Chunk], None]
    ) -> None:
        self.folder = Folder(Path(options.disk_cache_dir or "").expanduser().absolute(), options.disk_cache_bytes)
        self._model, self._carrier, self._page_size = model, carrier, options.block_size
        self._complain = Complaints()
        self._unwritten: dict[Chunk, None] = {}
        self._leaving: list[tuple[Chunk, Header, Parcel]] = []
        self._writes: deque[tuple[Chunk, int, Future[bool]]] = deque()  # under way, each with its size
        self._removals: deque[tuple[list[str], Future[None]]] = deque()
        self._backlog = 0
        self._paused_until = 0.0
        try:
            if self.folder.prepare():
                self._complain("unfinished", f"removed {self.folder.path / UNFINISHED}, an interrupted write")
        except OSError as error:
            self._pause(error)
        self.catalogue = Catalogue(self.folder, model, carrier.layout, index, lost, self._complain)
        self._writer = Background("kvboost-disk")
        self._remove_doomed()

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self.catalogue

    @property
    def busy(self) -> bool:
        return bool(self._unwritten)

    def published(self, chunk: Chunk) -> None:
        """A chunk has entered the pool. Its file is of no use without its ancestors', which may have been evicted."""
        self.catalogue.attach_children(chunk)
        missing = []
        while chunk.pages and chunk not in self and chunk not in self._unwritten and chunk.parent:
            missing.append(chunk)
            chunk = chunk.parent
        self._unwritten.update(dict.fromkeys(reversed(missing)))

    def refresh(self) -> None:
        """Take in what other processes have written, and let go of what has been evicted."""
        self._remove_doomed()
        self._reap()
        coming = {self.catalogue.name_of(chunk) for chunk, *_ in self._writes}
        self.catalogue.refresh(coming, going={name for names, _ in self._removals for name in names})
        self._remove_doomed()

    def pump(self) -> None:
        """Hand the writer as many chunks as its backlog has room for."""
        self._reap()
        while self._unwritten and self._backlog < BACKLOG_BYTES:
            self.put(next(iter(self._unwritten)))
        self.commit()

    def wait(self) -> None:
        """Until the oldest write is done."""
        if self._writes:
            self._writes[0][2].exception()
        self._reap()

    def flush(self) -> None:
        self._reap()
        while self._unwritten or self._writes:
            self.pump()
            self.wait()
        self._remove_doomed()
        self._writer.submit(lambda: None).result()
        self._reap()

    def close(self) -> None:
        self._writer.close()

    def put(self, chunk: Chunk) -> None:
        if self._unwritten.pop(chunk, True) or not chunk.pages or time.monotonic() < self._paused_until:
            return
        if self._backlog >= BACKLOG_BYTES:
            self.commit()
            while self._backlog >= BACKLOG_BYTES:
                self.wait()
            if not chunk.pages:  # it went with an ancestor whose write failed
                return
        assert chunk.parent is not None
        whole = whole_tokens(chunk, self._carrier.layout)
        try:
            kv = devices.briefly_pinned(self._carrier.layout.size(len(chunk.tokens), whole), self._carrier.device)
        except RuntimeError as error:
            self._pause(error)
            return
        header = Header(
            self._model, chunk.root, chunk.parent.prefix_hash, chunk.start, chunk.provenance, whole, chunk.tokens
        )
        self._leaving.append((chunk, header, outgoing(chunk, Packed([kv], whole), self._page_size)))
        self._backlog += len(kv)
        self.catalogue.add(chunk)

    def commit(self) -> None:
        self._remove_doomed()
        leaving, self._leaving = self._leaving, []
        saved = Future[devices.Event]()
        try:
            saved.set_result(self._carrier.save([parcel for *_, parcel in leaving]) if leaving else None)
        except RuntimeError as error:
            saved.set_exception(error)
        for chunk, header, parcel in leaving:
            (kv,), name = parcel.packed.views, self.catalogue.name_of(chunk)
            job = functools.partial(self._write, name, header, kv, saved, chunk.used_ns)
            self._writes.append((chunk, len(kv), self._writer.submit(job)))

    def read(self, chunks: Sequence[Chunk]) -> list[Packed | None]:
        wanted = set(chunks)
        while any(chunk in wanted for chunk, *_ in self._writes):
            self.wait()
        found = self.catalogue.read(chunks)
        self._remove_doomed()
        return found

    def touch(self, chunks: Sequence[Chunk]) -> None:
        """A file has to count as used later than its children's, so that they are evicted first."""
        now, family = time.time_ns(), dict[Chunk, None]()
        for chunk in chunks:
            while chunk.parent and chunk not in family:
                family[chunk], chunk.used_ns = None, now - 1000 * chunk.depth
                chunk = chunk.parent
        self._unwritten.update({chunk: None for chunk in family if chunk.pages and chunk not in self})
        if times := {self.catalogue.name_of(chunk): chunk.used_ns for chunk in family if chunk in self}:
            self._writer.submit(functools.partial(self.folder.touch, times))

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        self._unwritten.pop(chunk, None)
        if chunk in self:
            self.catalogue.drop(chunk, keep=not erase)
            self.catalogue.doomed += [self.catalogue.name_of(chunk)] * erase

    def erase_all(self) -> None:
        """Remove every file of this model, also those that are not in the index."""
        self.flush()
        self.catalogue.doom_all()
        self.flush()

    def _remove_doomed(self) -> None:
        names, self.catalogue.doomed = self.catalogue.doomed, []
        if names:
            self._removals.append((names, self._writer.submit(functools.partial(self.folder.remove, names))))

    def _write(self, name: str, header: Header, kv: torch.Tensor, saved: Future[devices.Event], used_ns: int) -> bool:
        if time.monotonic() < self._paused_until:
            return False
        self._carrier.wait(saved.result())
        try:
            return self.folder.write(name, chunkfile.encode(header, kv.numpy()), used_ns)
        except OSError as error:
            self._pause(error)
            return False

    def _reap(self) -> None:
        while self._removals and self._removals[0][1].done():
            if error := self._removals.popleft()[1].exception():
                self._complain("write", f"cannot remove files from the disk cache in {self.folder.path}: {error}")
        while self._writes and self._writes[0][2].done():
            chunk, size, future = self._writes.popleft()
            self._backlog -= size
            if (error := future.exception()) and not isinstance(error, torch.OutOfMemoryError):
                self._pause(error)
            if error or not future.result():
                self.catalogue.lose(chunk)

    def _pause(self, error: BaseException) -> None:
        self._paused_until = time.monotonic() + RETRY_SECONDS
        self._complain(
            "write", f"cannot write to the disk cache in {self.folder.path}, so new text is not kept there: {error}"
        )
