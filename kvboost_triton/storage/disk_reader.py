"""Reads one model's files in a cache folder. All of this may wait, so none of it runs in the scheduler's thread."""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost_triton.cache.chunk import Chunk, prefix_hash
from kvboost_triton.cache.tier import stored_tokens
from kvboost_triton.log import WarnOnce
from kvboost_triton.packing import Layout, PackedChunk
from kvboost_triton.storage import chunkfile
from kvboost_triton.storage.chunkfile import Damaged, Header, NewerFormat
from kvboost_triton.storage.disk_files import CHUNK_NAME, Folder

_LARGE, _REST = 1000, 20  # listing a folder of so many files takes at most one part in so many of the time


class Changes(NamedTuple):
    """How a folder differs from what was last seen of it."""

    gone: list[str]
    new: list[Header]  # parents after their children


class FolderReader:
    def __init__(self, folder: Folder, model: bytes, layout: Layout, warn_once: WarnOnce) -> None:
        self.prefix = f"{model.hex()[:16]}-"
        self.known: set[str] = set()  # the files that a scan need not report. Any thread may add or remove one
        self.doomed: deque[str] = deque()  # files for the writer to remove
        self._folder = folder
        self._model = model
        self._layout = layout
        self._warn_once = warn_once
        self._next_listing = 0.0

    def name_of(self, chunk: Chunk) -> str:
        return f"{self.prefix}{chunk.prefix_hash.hex()}.safetensors"

    def scan(self) -> Changes:
        if time.monotonic() < self._next_listing or not self._folder.has_changed():
            return Changes([], [])
        started, before = time.monotonic(), self.known.copy()  # first, or a file written meanwhile would seem gone
        try:
            names = self._folder.listing()
        except OSError:
            names = set()
        gone = before - names
        new = names - before
        self.known -= gone
        self.known |= new
        if len(names) > _LARGE:
            self._next_listing = time.monotonic() + _REST * (time.monotonic() - started)
        headers = filter(None, map(self._header, sorted(new)))
        return Changes(list(gone), sorted(headers, key=lambda header: -header.start))

    def holds_only_other_models(self) -> bool:
        prefixes = {name[: len(self.prefix)] for name in self.known if CHUNK_NAME.fullmatch(name)}
        return bool(prefixes) and self.prefix not in prefixes

    def read(self, chunks: Sequence[Chunk]) -> list[PackedChunk | None]:
        try:
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:  # for the checksums
                return list(threads.map(self._kv, chunks))
        except RuntimeError:  # no thread can be started, as when the program is exiting
            return list(map(self._kv, chunks))

    def _kv(self, chunk: Chunk) -> PackedChunk | None:
        header, kv = self._open(self.name_of(chunk), with_kv=True)
        if not header or kv is None or not header.serves(chunk):
            return None
        return self._layout.packed(torch.from_numpy(kv), stored_tokens(chunk, self._layout), header.unquantised_tokens)

    def _header(self, name: str) -> Header | None:
        if not CHUNK_NAME.fullmatch(name):
            self._warn_once("foreign", f"{self._folder.path / name} is not a cache file, and is left alone")
            return None
        return self._open(name, with_kv=False)[0] if name.startswith(self.prefix) else None

    def _open(self, name: str, *, with_kv: bool) -> tuple[Header | None, NDArray[np.uint8] | None]:
        path = self._folder.path / name
        try:
            with contextlib.suppress(FileNotFoundError):  # evicted
                header, kv = chunkfile.read(path, with_kv=with_kv)
                if header.model != self._model or prefix_hash(header.parent, header.tokens).hex() not in name:
                    raise Damaged("it holds another chunk than its name says")
                return header, kv
        except Damaged as error:
            self._warn_once("damaged", f"{path} is damaged, so its text will be computed again: {error}")
            self.doomed.append(name)
        except NewerFormat as error:
            self._warn_once("newer", f"{path} is not used: {error}")
        except OSError as error:
            self._warn_once("read", f"cannot read {path}: {error}")
        return None, None
