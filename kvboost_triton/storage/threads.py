"""Runs the storage tiers' work in threads, so that no step waits for it."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from kvboost_triton.cache.tier import Job

Wake = Callable[[], None]  # tells the scheduler's thread that a tier has something for its next poll


class _Stopwatch:
    """Times a job. Time in the queue counts only while the queue stands still, so that a burst is no stall."""

    def __init__(self, threads: Background) -> None:
        self._threads = threads
        self._submitted = time.monotonic()
        self.started = 0.0
        self.ended = 0.0

    def __call__(self) -> float:
        since = self.started or max(self._submitted, self._threads.last_start)
        return (self.ended or time.monotonic()) - since


class Background:
    """Starts jobs in order, in daemon threads. Unlike an executor, it still takes jobs while the program exits."""

    def __init__(self, name: str, wake: Wake = lambda: None, threads: int = 1) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job[Any], _Stopwatch, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._wake = wake
        self._threads = threads
        self.last_start = 0.0
        for _ in range(threads):
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, work: Callable[[], Any]) -> Job[Any]:
        watch = _Stopwatch(self)
        job = Job[Any](watch)
        self._jobs.put((job, watch, work))
        return job

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _serve(self) -> None:
        while entry := self._jobs.get():
            self._run(*entry)
            del entry  # it holds the chunk's bytes

    def _run(self, job: Job[Any], watch: _Stopwatch, work: Callable[[], Any]) -> None:
        if not job.set_running_or_notify_cancel():
            return
        watch.started = time.monotonic()
        self.last_start = watch.started
        try:
            result = work()
            watch.ended = time.monotonic()
        except Exception as error:
            job.set_exception(error)
        else:
            job.set_result(result)
        self._wake()
