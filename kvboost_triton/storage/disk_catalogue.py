"""Which of a folder's files are sound chunks of one model, and where they hang in the index."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost_triton.cache.chunk import Chunk, loose_root, prefix_hash
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.complaints import Complaints
from kvboost_triton.packing import Layout, Packed
from kvboost_triton.storage import chunkfile
from kvboost_triton.storage.chunkfile import Damaged, Header, NewerFormat
from kvboost_triton.storage.disk_folder import CHUNK_NAME, Folder

_LARGE, _REST = 1000, 20  # listing a folder of so many files takes at most one part in so many of the time


class Catalogue:
    def __init__(
        self,
        folder: Folder,
        model: bytes,
        layout: Layout,
        index: ChunkIndex,
        lost: Callable[[Chunk], None],
        complain: Complaints,
    ) -> None:
        self._folder, self._model, self._layout, self._index = folder, model, layout, index
        self._lost, self._complain = lost, complain
        self._prefix = f"{model.hex()[:16]}-"
        self._linked: dict[str, Chunk] = {}  # by file name
        self._orphans: dict[bytes, dict[str, Chunk]] = {}  # by the prefix hash of the parent that they lack
        self._seen: dict[str, bytes | None] = {}  # every other file, with that hash if it is an orphan
        self.doomed: list[str] = []  # for the owner to remove
        self._next_listing = 0.0
        self.refresh(set(), set())
        models = {name[: len(self._prefix)] for name in [*self._seen, *self._linked] if CHUNK_NAME.fullmatch(name)}
        if models and self._prefix not in models:
            complain(
                "model",
                f"{folder.path} holds no cache for this model yet: its files are for other weights, "
                "or another config, dtype, kv_cache_bits or chunk_size",
            )

    def __contains__(self, chunk: Chunk) -> bool:
        return self._linked.get(self.name_of(chunk)) is chunk

    def __len__(self) -> int:
        return len(self._linked)

    def name_of(self, chunk: Chunk) -> str:
        return f"{self._prefix}{chunk.prefix_hash.hex()}.safetensors"

    def add(self, chunk: Chunk) -> None:
        self._forget(self.name_of(chunk))
        self._linked[self.name_of(chunk)] = chunk

    def drop(self, chunk: Chunk, *, keep: bool) -> None:
        """Unlink a chunk's file. With `keep`, it waits for the chunk's parent to come back."""
        del self._linked[self.name_of(chunk)]
        if keep and chunk.parent:
            self._orphan(self.name_of(chunk), chunk, chunk.parent.prefix_hash)

    def lose(self, chunk: Chunk) -> None:
        if chunk in self:
            self.drop(chunk, keep=False)
            self._lost(chunk)

    def doom_all(self) -> None:
        """Mark every file of this model for removal. The index must hold none of their chunks any more."""
        with contextlib.suppress(OSError):
            names = (path.name for path in self._folder.path.glob(f"{self._prefix}*"))
            self.doomed += filter(CHUNK_NAME.fullmatch, names)
        for name in self.doomed:
            self._forget(name)

    def refresh(self, coming: set[str], going: set[str]) -> None:
        """Catch up with the folder, in which our own writer has yet to add and remove these files."""
        if time.monotonic() < self._next_listing or not self._folder.has_changed():
            return
        started = time.monotonic()
        try:
            names = self._folder.listing() - going
        except OSError:
            names = set()
        present = names | coming
        for chunk in [self._linked[name] for name in self._linked.keys() - present]:
            self.lose(chunk)
        for name in self._seen.keys() - present:
            self._forget(name)
        new = names - self._linked.keys() - self._seen.keys()
        if len(names) > _LARGE:
            self._next_listing = time.monotonic() + _REST * (time.monotonic() - started)
        headers = [header for name in sorted(new) if (header := self._enter(name))]
        for key, root in {header.parent: header.root for header in headers}.items():
            if key in (root, loose_root(root)):
                self.attach_children(self._index.top(key, root))
            elif parent := self._index.chunks.get(key):
                self.attach_children(parent)

    def attach_children(self, parent: Chunk) -> None:
        """Bring into the index the files that continue a chunk."""
        parents = [parent]
        for parent in parents:
            for name, chunk in self._orphans.pop(parent.prefix_hash, {}).items():
                del self._seen[name]
                known = self._index.chunks.get(chunk.prefix_hash)  # this process may have computed it too
                if known is None:
                    self._index.link(known := chunk, parent)
                self._linked[name] = known
                parents.append(known)

    def read(self, chunks: Sequence[Chunk]) -> list[Packed | None]:
        names = list(map(self.name_of, chunks))
        try:
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:  # for the checksums
                files = list(threads.map(lambda name: self._open(name, with_kv=True), names))
        except RuntimeError:  # no thread can be started, as when the program is exiting
            files = [self._open(name, with_kv=True) for name in names]
        found: list[Packed | None] = []
        for chunk, (header, kv) in zip(chunks, files, strict=True):
            fits = header and header.serves(chunk)
            if header and fits and kv is not None and kv.shape == (self._layout.size(len(chunk.tokens), header.whole),):
                found.append(Packed([torch.from_numpy(kv)], header.whole))
            else:
                found.append(None)
        for chunk, packed in zip(chunks, found, strict=True):
            if packed is None:
                self.lose(chunk)
                self._forget(self.name_of(chunk))
        return found

    def _enter(self, name: str) -> Header | None:
        self._seen[name] = None
        if not CHUNK_NAME.fullmatch(name):
            self._complain("foreign", f"{self._folder.path / name} is not a cache file, and is left alone")
        elif name.startswith(self._prefix) and (header := self._open(name, with_kv=False)[0]):
            self._orphan(name, header.chunk(), header.parent)
            return header
        return None

    def _open(self, name: str, *, with_kv: bool) -> tuple[Header | None, NDArray[np.uint8] | None]:
        path = self._folder.path / name
        try:
            with contextlib.suppress(FileNotFoundError):  # evicted
                header, kv = chunkfile.read(path, with_kv=with_kv)
                if header.model != self._model or prefix_hash(header.parent, header.tokens).hex() not in name:
                    raise Damaged("it holds another chunk than its name says")
                return header, kv
        except Damaged as error:
            self._complain("damaged", f"{path} is damaged, so its text will be computed again: {error}")
            self.doomed.append(name)
        except NewerFormat as error:
            self._complain("newer", f"{path} is not used: {error}")
        except OSError as error:
            self._complain("read", f"cannot read {path}: {error}")
        return None, None

    def _orphan(self, name: str, chunk: Chunk, parent: bytes) -> None:
        self._seen[name] = parent
        self._orphans.setdefault(parent, {})[name] = chunk

    def _forget(self, name: str) -> None:
        if parent := self._seen.pop(name, None):
            del self._orphans[parent][name]
            if not self._orphans[parent]:
                del self._orphans[parent]
