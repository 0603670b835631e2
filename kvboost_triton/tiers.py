"""Puts a runner's cache together: the pool, the host, and the disk and the shared server where they are wanted."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from kvboost_triton.cache.index import ChunkIndex
from kvboost_triton.cache.store import ChunkStore
from kvboost_triton.cache.tier import Lost, StorageTier
from kvboost_triton.kv.transfer import Transfer
from kvboost_triton.loading import identity
from kvboost_triton.log import WarnOnce
from kvboost_triton.model.legacy_kv import Expanded
from kvboost_triton.model.runner import Runner
from kvboost_triton.model.shared_weights import IdentityGuard
from kvboost_triton.options import EngineOptions
from kvboost_triton.repair.lexicon import Lexicon
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.reuse.sliding_window import frames_of
from kvboost_triton.storage.disk import DiskTier
from kvboost_triton.storage.remote import RemoteTier
from kvboost_triton.storage.threads import Wake


class Storage(NamedTuple):
    """What the tiers on disk and on a server need."""

    identity: bytes
    guard: IdentityGuard
    wake: Wake


def storage_for(runner: Runner, options: EngineOptions, wake: Wake, warn_once: WarnOnce) -> Storage | None:
    """Hash the model, if its cache is to be stored and it has an identity to be stored under."""
    if not options.has_storage:
        return None
    if cause := identity.obstacle(runner.model.module):
        warn_once("identity", f"this model's cache is not kept on disk or on a server, since {cause}")
        return None
    guard = IdentityGuard(runner.shared.tensors, runner.pool.ops)
    return Storage(identity.identify(runner, options.chunk_size), guard, wake)


def make_cache(runner: Runner, options: EngineOptions, tokenizer: Any, storage: Storage | None = None) -> CacheManager:
    carrier = Transfer(runner.pool)
    if storage:
        carrier = Transfer(runner.pool, Expanded(runner.model.module, runner.pool), storage.guard.held_until)

    def open_tiers(index: ChunkIndex, lost: Lost) -> list[StorageTier]:
        assert storage
        arguments = storage.identity, options, carrier, index, lost, storage.wake
        with contextlib.ExitStack() as on_failure:
            remote = RemoteTier(*arguments) if options.remote_cache_url else None
            if remote:
                on_failure.callback(remote.close)
            disk = DiskTier(*arguments) if options.disk_cache_dir else None
            on_failure.pop_all()
        return [tier for tier in (disk, remote) if tier]

    store = ChunkStore(runner.pool.size, options, carrier, open_tiers if storage else None, frames_of(runner.pool))
    return CacheManager(runner, store, options, Lexicon(tokenizer))
