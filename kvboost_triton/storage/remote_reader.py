"""Looks prompts up on a shared server, and reads chunks. All of this waits, so none of it is for the scheduler."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk, after_moved_root, prefix_hash
from kvboost_triton.cache.tier import packed_size, stored_tokens
from kvboost_triton.log import WarnOnce
from kvboost_triton.packing import Layout, PackedChunk
from kvboost_triton.storage import chunkfile
from kvboost_triton.storage.chunkfile import Damaged, Header, NewerFormat
from kvboost_triton.storage.redis_client import RedisClient
from kvboost_triton.storage.remote_index import HASH_BYTES, Directory

# A server that takes longer counts as gone: for all of a lookup, and for a read besides the time for its bytes.
WAIT_SECONDS = 2
SLOWEST_BYTES_A_SECOND = 10e6


class ServerReader:
    def __init__(self, link: RedisClient, keys: Directory, model: bytes, layout: Layout, chunk_size: int) -> None:
        self._link = link
        self._keys = keys
        self._model = model
        self._layout = layout
        self._chunk_size = chunk_size
        self._warn_once = WarnOnce()

    def find(
        self, root: bytes, parent: bytes, rest: Tokens, anchored: Tokens, indexed: Callable[[bytes], bool]
    ) -> dict[bytes, Header]:
        """The chunks that continue `parent` with `rest` or hold parts of `anchored`, in five round trips at most."""
        keys = self._keys.starts(parent, rest) + self._keys.anchors(root, anchored)
        deadline = time.monotonic() + WAIT_SECONDS + len(keys) * 1e-4

        def cards_of(names: Iterable[bytes | None]) -> dict[bytes, Header]:
            wanted = [name for name in set(names) if name and not indexed(name)]
            values = zip(
                wanted, self._link.get([self._keys.key("card", name) for name in wanted], deadline), strict=True
            )
            return {name: found[0] for name, value in values if (found := self._open(name, root, value, with_kv=False))}

        cards = cards_of(self._link.get(keys, deadline))
        known = {root, after_moved_root(root), *cards}
        orphans = [name for name, card in cards.items() if card.parent not in known and not indexed(card.parent)]
        lines = filter(None, self._link.get([self._keys.key("line", name) for name in orphans], deadline))
        ancestors = {line[at : at + HASH_BYTES] for line in lines for at in range(0, len(line), HASH_BYTES)}
        cards |= cards_of(ancestors - known)
        if self._layout.state_rows:
            cards |= cards_of(self._keys.snapshots(parent, rest, lambda name: name in cards or indexed(name)))
        return cards

    def read(self, chunks: Sequence[Chunk]) -> list[PackedChunk | None]:
        size = sum(packed_size(chunk, self._layout) for chunk in chunks)
        deadline = time.monotonic() + WAIT_SECONDS + size / SLOWEST_BYTES_A_SECOND
        values = self._link.get([self._keys.key("kv", chunk.prefix_hash) for chunk in chunks], deadline)
        found = []
        for chunk in chunks:
            opened = self._open(chunk.prefix_hash, chunk.root, values.pop(0), with_kv=True)
            fits = opened and opened[0].serves(chunk)
            found.append(
                self._layout.packed(
                    torch.from_numpy(opened[1]), stored_tokens(chunk, self._layout), opened[0].unquantised_tokens
                )
                if opened and fits
                else None
            )
        return found

    def _open(self, name: bytes, root: bytes, data: bytes | None, *, with_kv: bool) -> tuple[Header, np.ndarray] | None:
        try:
            if data is None:
                return None
            header, kv = chunkfile.decode(data)
            count = len(header.tokens)
            stored = stored_tokens(header.chunk(), self._layout)
            fits = (
                self._layout.packed(torch.from_numpy(kv), stored, header.unquantised_tokens)
                if with_kv
                else kv.shape == (0,)
            )
            named = (header.model, header.root, prefix_hash(header.parent, header.tokens)) == (self._model, root, name)
            if not named or not 0 < count <= self._chunk_size or not fits:
                raise Damaged("it holds another chunk than its key says")
            return header, kv
        except (Damaged, NewerFormat) as error:
            self._warn_once("damaged", f"an entry of the shared cache is not used, and will be computed again: {error}")
            return None
