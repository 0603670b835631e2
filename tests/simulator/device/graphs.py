"""CUDA graphs: a capture runs nothing, and a replay uses the addresses and numbers of the capture."""

from __future__ import annotations

import itertools
import time

from tests.simulator.counts import count, hazard
from tests.simulator.device import memory, operators, streams
from tests.simulator.device.streams import Capture, Work, locked
from tests.simulator.settings import SETTINGS

_numbers = itertools.count(1)


def graph_pool_handle() -> memory.Pool:
    return 0, next(_numbers)


@locked
def leave_pool(gpu: int, pool: memory.Pool) -> None:
    if pool not in memory.CAPTURING_POOLS:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    memory.CAPTURING_POOLS.remove(pool)


@locked
def release_pool(gpu: int, pool: memory.Pool) -> None:
    if memory.POOL_USERS[pool] <= 0:
        raise RuntimeError("uc >= 0 INTERNAL ASSERT FAILED")
    memory.POOL_USERS[pool] -= 1


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._ready = False
        self._users = memory.POOL_USERS

    @locked
    def capture_begin(self, pool: memory.Pool | None = None, capture_error_mode: str = "global", **_: bool) -> None:
        self._queue = queue = streams.current()
        if queue is streams.DEFAULTS[queue.gpu]:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if queue.capture or self._ready:
            raise RuntimeError("This stream is being captured, or this graph already owns a capture.")
        pool = pool or graph_pool_handle()
        if memory.POOL_USERS.get(pool) == 0:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED (the pool has outlived its last graph)")
        if pool in memory.CAPTURING_POOLS:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        memory.POOL_USERS[pool] += 1
        memory.CAPTURING_POOLS.add(pool)
        operators.CAPTURING_GENERATORS.add(queue.gpu)
        self._before = queue.after
        queue.after = {}
        self._capture = queue.capture = Capture(pool, capture_error_mode)
        streams.CAPTURES.append(self._capture)

    @locked
    def capture_end(self) -> None:
        capture = self._capture
        queue = self._queue
        if streams.current() is not queue:
            raise RuntimeError("Capture must end on the same stream it began on.")
        streams.CAPTURES.remove(capture)
        joined = [other for other in streams.QUEUES if other.capture is capture]
        loose = any(other.after.get(other, 0) > queue.after.get(other, 0) for other in joined)
        for other in joined:
            other.capture = None
            other.after = {}
        queue.after = self._before
        if capture.broken or loose:
            if not SETTINGS.failed_capture_keeps_pool:
                leave_pool(queue.gpu, capture.pool)
                release_pool(queue.gpu, capture.pool)
            cause = "operation failed due to a previous error during capture"
            streams.fail(cause if capture.broken else "capturing stream has unjoined work")
        leave_pool(queue.gpu, capture.pool)
        operators.CAPTURING_GENERATORS.discard(queue.gpu)
        touched = {allocation for work in capture.work for allocation in work.touched}
        self._borrowed = [one for one in touched if not one.segment.owner or one.segment.owner[0] != capture.pool]
        self._ready = True
        count("capture", "graph")

    @locked
    def replay(self) -> None:
        if not self._ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        memory.collect()
        for allocation in self._borrowed:
            if not allocation.live:
                user = next(work.name for work in self._capture.work if allocation in work.touched)
                hazard(f"a replay of {user} uses {allocation.size} bytes that have been freed")
        count("replay", "graph")
        work = self._capture.work
        queue = streams.current(self._queue.gpu)
        queue.busy_until = max(queue.busy_until, time.perf_counter()) + SETTINGS.replay_ms / 1000
        queue.put(Work("replay", lambda: [item.execute() for item in work], self._borrowed))

    def pool(self) -> memory.Pool:
        return self._capture.pool

    def reset(self) -> None:
        if self._ready:
            self._ready = False
            self._users[self._capture.pool] -= 1

    __del__ = reset
