"""The one way in to an engine's private parts, for the benchmarks and the tests."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from kvboost_triton.backend.registry import Ops
from kvboost_triton.engine import KVBoost
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.layers import moe
from kvboost_triton.layers.streaming import Streamer
from kvboost_triton.loading import inspection
from kvboost_triton.loading.placement import Placed
from kvboost_triton.model.graphs import Limits
from kvboost_triton.model.runner import Runner

T = TypeVar("T")


class Inside:
    """Reading is safe while the engine is idle. Whatever changes its state goes through `call`."""

    def __init__(self, engine: KVBoost) -> None:
        self._engine = engine
        self.scheduler = engine._worker.call(lambda scheduler: scheduler)
        self.runner = self.scheduler.runner
        self.cache = self.scheduler.cache
        self.pool = self.runner.pool
        self.store = self.cache.store
        self.plan = engine._prepared.plan
        self.statuses = {row.feature: row for row in engine._prepared.statuses}
        self.adapters = self.scheduler.adapters
        self.eos = engine._defaults.eos

    @property
    def kv(self) -> Tensor:
        """The tensor of a pool that has only one: [layers, 2, pages, page_size, kv_heads, head_size]."""
        (group,) = self.pool.groups
        return group.pages

    @property
    def module(self) -> Any:
        """The engine's copy of the transformers model."""
        return self.runner.model.module

    @property
    def streamer(self) -> Streamer | None:
        hooks = (hook for module in self.module.modules() for hook in module._forward_hooks.values())
        return next((hook.__self__ for hook in hooks if isinstance(getattr(hook, "__self__", None), Streamer)), None)

    @property
    def staging_buffers(self) -> list[Tensor]:
        return [buffer for buffer, _ in self.pool.staging._ring]

    @property
    def disk_reader(self) -> Any:
        return self.tier("disk")._files

    def call(self, job: Callable[[], T]) -> T:
        """Run a job in the scheduler's thread, between two steps."""
        return self._engine._worker.call(lambda scheduler: job())

    def follow_model(self) -> None:
        """Check the caller's model, as each call does first."""
        self._engine._follow_model()

    def poison(self) -> None:
        """Fill the pool with NaN, so that reading what was never written shows."""
        for group in self.pool.groups:
            group.pages.fill_(math.nan)
        for states in self.pool.states.layers:
            states.fill_(math.nan)

    def demote(self) -> None:
        """Move all cached text out of the pool."""
        self.call(self.store.demote)

    def wait_for_storage(self) -> None:
        """Read from the storage tiers even where computing would be sooner."""
        self.cache.deadline.min_seconds = math.inf

    def tier(self, name: str) -> Any:
        return next(tier for tier in self.store.tiers if tier.name == name)

    def tokens_of(self, prompt: Any, options: dict[str, Any]) -> list[int]:
        return self._engine._count(prompt, options)

    def request(self, prompt: Any, **options: Any) -> Any:
        """A request that is not submitted."""
        return self._engine._request(prompt, options, 0.0)

    def submit_together(self, requests: list[tuple[Any, dict[str, Any]]]) -> list[Any]:
        """Start prompts, each with its options, in the same step."""
        return self._engine._start([self.request(prompt, **options) for prompt, options in requests])


def bare_runner(placed: Placed, ops: Ops, pages: int, bits: int = 16, max_states: int = 16) -> Runner:
    """A runner without the trials that need values, so that it also works on the meta device."""
    model, spec = inspection.survey(placed.module, placed.device, bool(placed.plan and placed.plan.table_bytes))
    moe.use(placed.module, ops)
    runner = Runner(spec, model, KVPool(spec, ops, 16, bits), Limits(32, 32))
    runner.resize(pages)
    runner.pool.states.resize(max_states)
    return runner
