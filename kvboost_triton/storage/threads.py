"""The threads that the storage tiers hand their work to."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Wake = Callable[[], None]  # tells the scheduler's thread that there is something to take in


class Background:
    """Threads that start jobs in order. Unlike an executor's, they still take jobs while the program exits."""

    def __init__(self, name: str, wake: Wake = lambda: None, threads: int = 1) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._wake, self._threads = wake, threads
        for _ in range(threads):
            threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._jobs.put((future := Future[Any](), job))
        return future

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _serve(self) -> None:
        while entry := self._jobs.get():
            if entry[0].set_running_or_notify_cancel():
                try:
                    entry[0].set_result(entry[1]())
                except Exception as error:
                    entry[0].set_exception(error)
                self._wake()
            del entry  # it holds the chunk's bytes
