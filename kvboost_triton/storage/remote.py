"""The tier on a server that many engines share. It is asked about each prompt, and written to in the background."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk, Provenance, after_moved_root
from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.cache.tier import Carrier, Job, Lost, finished
from kvboost_triton.options import EngineOptions
from kvboost_triton.packing import PackedChunk
from kvboost_triton.storage import chunkfile
from kvboost_triton.storage.chunkfile import Header
from kvboost_triton.storage.redis_client import READERS, RedisClient
from kvboost_triton.storage.remote_index import Directory
from kvboost_triton.storage.remote_reader import ServerReader
from kvboost_triton.storage.threads import Background, Wake
from kvboost_triton.storage.writer import WriteBehind, Writing

FLUSH_SECONDS = 10
RENEW_SECONDS = 60  # how often a chunk in use has its life renewed, and is sent again if it has gone
MAX_KNOWN = 1 << 15  # chunks that are remembered to be on the server


class RemoteTier:
    """A `StorageTier` that holds what lookups have found. When its backlog is full, a chunk is not shared."""

    name = "remote"
    congested = False

    def __init__(
        self, model: bytes, options: EngineOptions, carrier: Carrier, index: ChunkIndex, lost: Lost, wake: Wake
    ) -> None:
        self.link = RedisClient(options.remote_cache_url or "", options.remote_cache_ttl)
        self._keys = Directory(model, index.chunk_size)
        self._model = model
        self._index = index
        self._lost = lost
        self._server = ServerReader(self.link, self._keys, model, carrier.layout, index.chunk_size)
        self._readers = Background("kvboost-remote-reader", wake, READERS)
        self._lookups: dict[Future[dict[bytes, Header]], tuple[bytes, Future[None]]] = {}  # with root and outcome
        self._wake = wake
        self._has_states = carrier.layout.state_rows > 0
        self.renew_seconds = min(RENEW_SECONDS, options.remote_cache_ttl / 4)
        self._outages = 0
        self._found: OrderedDict[Chunk, None] = OrderedDict()  # the latest used is last, as in the next
        self._renewed: OrderedDict[bytes, float] = OrderedDict()  # when, for each prefix hash that should be there
        self._writer = WriteBehind(
            Background("kvboost-remote-writer", wake), model, carrier, options.block_size, self._write
        )

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._found

    @property
    def busy(self) -> bool:
        return self._writer.busy or bool(self._lookups)

    def discover(self, root: bytes, tokens: Tokens, moved: bool) -> Job[None]:
        while len(self._found) > MAX_KNOWN:
            self._lost(self._found.popitem(last=False)[0])
        if not self.link.up:
            return finished(None)
        chunks, cached = self._index.known_length(root, tokens, self._has_states)
        unquantised_tokens = cached // self._index.chunk_size
        parent = chunks[unquantised_tokens - 1].prefix_hash if unquantised_tokens else root
        rest = tokens[unquantised_tokens * self._index.chunk_size :]
        anchored = tokens[cached:] if moved else tokens[:0]
        find = functools.partial(self._server.find, root, parent, rest, anchored, self._index.chunks.__contains__)
        lookup = self._readers.submit(find)
        self._lookups[lookup] = root, (linked := Job[None](lookup.seconds))
        linked.add_done_callback(lambda _: lookup.cancel())  # one that is given up need not begin
        return linked

    def _link_up(self, root: bytes, cards: dict[bytes, Header]) -> None:
        children: dict[bytes, list[bytes]] = {}
        for name, card in cards.items():
            if name not in self._index.chunks:  # it may have been computed while the server was asked
                children.setdefault(card.parent, []).append(name)
        parents = [self._index.top(key, root) for key in (root, after_moved_root(root))]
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

    def read(self, chunks: Sequence[Chunk]) -> Job[list[PackedChunk | None]]:
        return self._readers.submit(functools.partial(self._server.read, chunks))

    def lose(self, chunk: Chunk) -> None:
        self._renewed.pop(chunk.prefix_hash, None)
        self._found.pop(chunk, None)
        self._lost(chunk)

    def published(self, chunk: Chunk) -> None:
        if chunk.prefix_hash not in self._renewed:
            self._writer.add([chunk])

    def touch(self, chunks: Sequence[Chunk]) -> None:
        if self._outages != self.link.outages:  # it may have come back empty
            self._outages = self.link.outages
            self._renewed = OrderedDict.fromkeys(self._renewed, -math.inf)
        now = time.monotonic()
        writable = self.link.takes_writes
        for chunk in chunks:
            if chunk in self._found:
                self._found.move_to_end(chunk)
            renewed = self._renewed.get(chunk.prefix_hash)
            if writable and renewed is None and chunk.resident:
                self._writer.add([chunk])
            elif writable and renewed is not None and now - renewed > self.renew_seconds:
                self._note(chunk, now)
                self._writer.submit(chunk, functools.partial(self._write, chunk, Header.of(self._model, chunk, 0)))

    def drop(self, chunk: Chunk, *, erase: bool) -> None:
        """Forget a chunk. The server's copy stays, since other engines may be using it."""
        self._writer.take(chunk)
        self._found.pop(chunk, None)

    def erase_all(self) -> Future[None]:
        """Leave the server as it is."""
        return finished(None)

    def stats(self) -> dict[str, int]:
        return {}

    def put(self, chunk: Chunk) -> None:
        if self._writer.take(chunk) and chunk.resident and self.link.takes_writes and not self._writer.full:
            with contextlib.suppress(RuntimeError):
                self._writer.stage(chunk)

    def commit(self) -> None:
        for chunk in self._writer.commit():
            self._note(chunk, time.monotonic())

    def poll(self) -> None:
        self._writer.poll(self._written, self.put, self.commit)
        for lookup in [lookup for lookup in self._lookups if lookup.done()]:
            root, linked = self._lookups.pop(lookup)
            if not lookup.cancelled():
                self._link_up(root, lookup.result())
            if linked.set_running_or_notify_cancel():
                linked.set_result(None)
            self._wake()

    def flush(self) -> Future[None]:
        return self._writer.flush(FLUSH_SECONDS)

    def close(self) -> None:
        self._readers.close()
        self._writer.thread.close()
        self.link.close()

    def _written(self, write: Writing) -> None:
        if write.written.exception() or not write.written.result():
            self._renewed.pop(write.chunk.prefix_hash, None)
            if not write.size and write.chunk.resident:  # it was to be renewed, and has gone from the server
                self._writer.add([write.chunk])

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
