"""The cache's hit rate beside plain LRU's, on made-up traffic. It needs no model."""

from __future__ import annotations

import argparse
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bench.timing import Row
from kvboost_triton.cache.store import ChunkStore, PublishCursor
from kvboost_triton.kv.packed import Layout
from kvboost_triton.options import EngineOptions

DOCUMENTS = 1000
CHUNKS_EACH = 4
CAPACITY = 400  # so the cache holds a tenth of the documents


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=20_000)


def pool_only_store(pages: int, **options: Any) -> ChunkStore:
    """Return a store with no KV behind its pages, and no room in its host tier."""
    transfer: Any = SimpleNamespace(layout=Layout(16, 1, 1), device=torch.device("cuda"))
    return ChunkStore(pages, EngineOptions(max_cache_bytes=0, **options), transfer)


def traffic(count: int) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, DOCUMENTS + 1)
    zipf = rng.choice(DOCUMENTS, count, p=weights / weights.sum())
    steps = np.arange(count)
    yield "uniform", rng.integers(DOCUMENTS, size=count)
    yield "Zipf", zipf
    yield "bursty: 60 documents, changing every 1,000 requests", steps // 1000 * 60 + rng.integers(60, size=count)
    yield "Zipf, with floods of 200 one-off documents", np.where(steps % 500 < 200, DOCUMENTS + steps, zipf)


def ours(documents: np.ndarray) -> float:
    store = pool_only_store(CAPACITY, chunk_size=1, block_size=1)
    hits = 0
    for document in documents.tolist():
        tokens = array("i", [document] * CHUNKS_EACH)
        length, chunks, pages = store.match(b"", tokens)
        store.touch(chunks)
        store.pages.hold(pages)
        pages.extend(store.allocate(CHUNKS_EACH - length))
        store.publish(PublishCursor(b""), tokens, pages, CHUNKS_EACH)
        store.pages.release(pages)
        hits += length
    return hits / (CHUNKS_EACH * len(documents))


def lru(documents: np.ndarray) -> float:
    kept = OrderedDict[int, bool]()
    hits = 0
    for document in documents.tolist():
        hits += kept.pop(document, False)
        kept[document] = True
        if len(kept) > CAPACITY // CHUNKS_EACH:
            kept.popitem(last=False)
    return hits / len(documents)


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    rows = [
        {"traffic": name, "ours": ours(documents), "LRU": lru(documents)}
        for name, documents in traffic(arguments.requests)
    ]
    return f"Hit rates, with room for {CAPACITY // CHUNKS_EACH} documents", rows
