"""The tier on a server that many engines share. It is asked about each prompt, and written to in the background."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk, Provenance, loose_root, prefix_hash
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.cache.tier import Carrier, Lost, whole_tokens
from kvboost_triton.complaints import Complaints
from kvboost_triton.options import EngineOptions
from kvboost_triton.packing import Packed
from kvboost_triton.storage import chunkfile
from kvboost_triton.storage.chunkfile import Damaged, Header, NewerFormat
from kvboost_triton.storage.remote_keys import HASH_BYTES, START_STEP, Directory
from kvboost_triton.storage.remote_link import Link
from kvboost_triton.storage.writer import WriteBehind

WAIT_SECONDS = 0.5  # for all of a lookup; and for a fetch, besides the time for its bytes
SLOWEST_BYTES_A_SECOND = 50e6
FLUSH_SECONDS = 10
RENEW_SECONDS = 60  # how often a chunk in use has its life renewed, and is sent again if it has gone
POLL_SECONDS = 0.01  # the longest wait for a write, so that a new request does not wait
MAX_KNOWN = 1 << 15  # chunks that are remembered to be on the server


class RemoteTier:
    """A `StorageTier` that holds what lookups have found. When its backlog is full, a chunk is not shared."""

    name = "remote"

    def __init__(self, model: bytes, options: EngineOptions, carrier: Carrier, index: ChunkIndex, lost: Lost) -> None:
        self.link = Link(options.remote_cache_url or "", options.remote_cache_ttl)
        self._keys, self._complain = Directory(model, index.chunk_size), Complaints()
        self._model, self._carrier, self._index, self._lost = model, carrier, index, lost
        self._renew_seconds, self._outages = min(RENEW_SECONDS, options.remote_cache_ttl / 4), 0
        self._found: OrderedDict[Chunk, None] = OrderedDict()  # the latest used is last, as in the next
        self._renewed: OrderedDict[bytes, float] = OrderedDict()  # when, for each prefix hash that should be there
        self._writer = WriteBehind("kvboost-remote-writer", model, carrier, options.block_size, self._write)

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._found

    @property
    def busy(self) -> bool:
        return bool(self._writer.queued)

    def discover(self, root: bytes, tokens: Tokens, moved: bool, again: bool) -> None:
        """Bring into the index what the server has of a prompt, in four round trips at most. It is asked once."""
        if again:
            return
        while len(self._found) > MAX_KNOWN:
            self._lost(self._found.popitem(last=False)[0])
        chunks, cached = self._index.match(root, tokens)
        if not self.link.up or len(tokens) - cached < START_STEP:
            return
        whole = cached // self._index.chunk_size
        keys = self._keys.starts(
            chunks[whole - 1].prefix_hash if whole else root, tokens[whole * self._index.chunk_size :]
        )
        keys += self._keys.anchors(root, tokens[cached:]) if moved else []
        deadline = time.monotonic() + WAIT_SECONDS + len(keys) * 1e-4
        cards = self._cards(root, self.link.get(keys, deadline), deadline)
        known = {root, loose_root(root), *cards}
        orphans = [
            name for name, card in cards.items() if card.parent not in known and card.parent not in self._index.chunks
        ]
        lines = filter(None, self.link.get([self._keys.key("line", name) for name in orphans], deadline))
        ancestors = {line[at : at + HASH_BYTES] for line in lines for at in range(0, len(line), HASH_BYTES)}
        self._link_up(root, cards | self._cards(root, ancestors - known, deadline))

    def _cards(self, root: bytes, names: Iterable[bytes | None], deadline: float) -> dict[bytes, Header]:
        wanted = [name for name in set(names) if name and name not in self._index.chunks]
        values = self.link.get([self._keys.key("card", name) for name in wanted], deadline)
        opened = (
            (name, self._open(name, root, value, with_kv=False)) for name, value in zip(wanted, values, strict=True)
        )
        return {name: found[0] for name, found in opened if found}

    def _link_up(self, root: bytes, cards: dict[bytes, Header]) -> None:
        children: dict[bytes, list[bytes]] = {}
        for name, card in cards.items():
            children.setdefault(card.parent, []).append(name)
        parents = [self._index.top(key, root) for key in (root, loose_root(root))]
        parents += [self._index.chunks[key] for key in children if key in self._index.chunks]
        for parent in parents:
            for name in (
                children.get(parent.prefix_hash, ()) if len(parent.tokens) in (0, self._index.chunk_size) else ()
            ):
                card = cards[name]
                if card.provenance == Provenance.MOVED or card.start == parent.stop:
                    self._index.link(chunk := card.chunk(), parent)
                    self._found[chunk] = None
                    self._note(chunk, -math.inf)
                    parents.append(chunk)

    def _open(self, name: bytes, root: bytes, data: bytes | None, *, with_kv: bool) -> tuple[Header, np.ndarray] | None:
        try:
            if data is None:
                return None
            header, kv = chunkfile.decode(data)
            count = len(header.tokens)
            size = self._carrier.layout.size(count, header.whole) if with_kv else 0
            named = (header.model, header.root, prefix_hash(header.parent, header.tokens)) == (self._model, root, name)
            if not named or not 0 < count <= self._index.chunk_size or kv.shape != (size,):
                raise Damaged("it holds another chunk than its key says")
            return header, kv
        except (Damaged, NewerFormat) as error:
            self._complain("damaged", f"an entry of the shared cache is not used, and will be computed again: {error}")
            return None

    def read(self, chunks: Sequence[Chunk]) -> list[Packed | None]:
        size = sum(
            self._carrier.layout.size(len(chunk.tokens), whole_tokens(chunk, self._carrier.layout)) for chunk in chunks
        )
        deadline = time.monotonic() + WAIT_SECONDS + size / SLOWEST_BYTES_A_SECOND
        values, found = self.link.get([self._keys.key("kv", chunk.prefix_hash) for chunk in chunks], deadline), []
        for chunk in chunks:
            opened = self._open(chunk.prefix_hash, chunk.root, values.pop(0), with_kv=True)
            fits = opened and opened[0].serves(chunk)
            found.append(Packed([torch.from_numpy(opened[1])], opened[0].whole) if opened and fits else None)
        for chunk, packed in zip(chunks, found, strict=True):
            if packed is None:
                self._renewed.pop(chunk.prefix_hash, None)
                self._found.pop(chunk, None)
                self._lost(chunk)
        return found

    def published(self, chunk: Chunk) -> None:
        if chunk.prefix_hash not in self._renewed:
            self._writer.add([chunk])

    def touch(self, chunks: Sequence[Chunk]) -> None:
        if self._outages != self.link.outages:  # it may have come back empty
            self._outages, self._renewed = self.link.outages, OrderedDict.fromkeys(self._renewed, -math.inf)
        now, writable = time.monotonic(), self.link.takes_writes
        for chunk in chunks:
            if chunk in self._found:
                self._found.move_to_end(chunk)
            renewed = self._renewed.get(chunk.prefix_hash)
            if writable and renewed is None and chunk.pages:
                self._writer.add([chunk])
            elif writable and renewed is not None and now - renewed > self._renew_seconds:
                self._note(chunk, now)
                self._writer.submit(chunk, functools.partial(self._write, chunk, Header.of(self._model, chunk, 0)))

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        """Forget a chunk. The server's copy stays, since other engines may be using it."""
        self._writer.take(chunk)
        self._found.pop(chunk, None)

    def erase_all(self) -> None:
        """Leave the server as it is."""

    def stats(self) -> dict[str, int]:
        return {}

    def put(self, chunk: Chunk) -> None:
        if self._writer.take(chunk) and chunk.pages and self.link.takes_writes and not self._writer.full:
            with contextlib.suppress(RuntimeError):
                self._writer.stage(chunk)

    def commit(self) -> None:
        for chunk in self._writer.commit():
            self._note(chunk, time.monotonic())

    def poll(self, idle: bool) -> None:
        if idle and self.busy:
            self._writer.wait(POLL_SECONDS)
        for chunk, size, written in self._writer.reap():
            if written.exception() or not written.result():
                self._renewed.pop(chunk.prefix_hash, None)
                if not size and chunk.pages:  # it had gone from the server
                    self._writer.add([chunk])
        while self._writer.queued and not (self._writer.full and self.link.takes_writes):
            self.put(next(iter(self._writer.queued)))
        self.commit()

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while (self._writer.queued or self._writer.writing) and time.monotonic() < deadline:
            self._writer.wait(POLL_SECONDS)
            self.poll(idle=False)

    def close(self) -> None:
        self._writer.thread.close()
        self.link.close()

    def _note(self, chunk: Chunk, when: float) -> None:
        self._renewed[chunk.prefix_hash] = when
        self._renewed.move_to_end(chunk.prefix_hash)
        if len(self._renewed) > MAX_KNOWN:
            self._renewed.popitem(last=False)

    def _write(self, chunk: Chunk, header: Header, kv: np.ndarray | None = None) -> bool:
        """Send a chunk, in the writer's thread. Without `kv`, renew what is there."""
        if not self.link.takes_writes:
            return False
        key = self._keys.key("kv", chunk.prefix_hash)
        entries, anchors = self._keys.entries(chunk, chunkfile.encode(header, np.zeros(0, np.uint8)))
        if kv is not None:
            entries[key] = chunkfile.encode(header, kv)
        # Text that was computed after a moved span is found only where there is no better copy.
        entries, spare = (entries, anchors) if header.provenance == Provenance.MOVED else (entries | anchors, {})
        return self.link.write(entries, spare, renewing=key if kv is None else None)
