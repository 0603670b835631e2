"""The one way in to an engine's private parts, for the benchmarks and the tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from kvboost_triton.engine import KVBoost

T = TypeVar("T")


class Inside:
    """Reading is safe while the engine is idle. Whatever changes its state goes through `call`."""

    def __init__(self, engine: KVBoost) -> None:
        self._engine = engine
        self.scheduler = engine._worker.call(lambda scheduler: scheduler)
        self.runner, self.cache = self.scheduler.model, self.scheduler.memory
        self.store = self.cache.store
        self.module, self.streamer = self.runner.module, self.runner.streamer
        self.plan, self.statuses = self.runner.plan, {status.feature: status for status in self.runner.statuses}
        self.adapters, self.eos = engine._adapters, engine._eos

    @property
    def kv(self) -> Any:
        """The pool's tensor: [layers, 2, pages, page_size, kv_heads, head_size]."""
        return self.runner.pool

    def call(self, job: Callable[[], T]) -> T:
        """Run a job in the scheduler's thread, between two steps."""
        return self._engine._worker.call(lambda scheduler: job())

    def demote(self) -> None:
        """Move all cached text out of the pool."""
        self.call(self.store.demote)

    def tier(self, name: str) -> Any:
        return next(tier for tier in self.store.tiers if tier.name == name)

    def request(self, prompt: Any, **options: Any) -> Any:
        """A request that is not submitted."""
        return self._engine._request(prompt, options, 0.0)
