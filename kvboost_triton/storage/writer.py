"""Work that the scheduler hands off."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Background:
    """A thread that runs jobs in order. Unlike an executor's, it still takes them while the program exits."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._jobs.put((future := Future[Any](), job))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while entry := self._jobs.get():
            try:
                entry[0].set_result(entry[1]())
            except Exception as error:
                entry[0].set_exception(error)
            del entry  # it holds the chunk's bytes
