"""Runs as the helper process that compiles a request's grammars first. It imports neither torch nor numpy.

llguidance cannot be interrupted, and a long chain of references overflows its stack. Here both end only this process.
Requests are pickles on standard input, and each line of standard output is a message in JSON.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import sys
import threading
import time
import traceback
from typing import Any

from kvboost_triton.text import lark
from kvboost_triton.text.grammar_writer import CompileVerdict, GrammarWriter

STACK_BYTES = 48 << 20
NICENESS = 5  # added to the engine's, so that its steps come first, and added again for a request that is not quick
MEMORY_BYTES = 1 << 30
QUICK_SECONDS = 1.0  # of CPU time, for a quick request
RUN_SECONDS = 30.0  # of CPU time, for all that a request does outside llguidance too
WATCH_SECONDS = 0.02
EXPIRED = 3  # the exit status when time has run out


def _send(kind: str, *fields: Any) -> None:
    sys.stdout.write(json.dumps([kind, *fields]) + "\n")
    sys.stdout.flush()


class _GrammarService:
    """Answers requests in one thread, while another watches the CPU time that they take."""

    def __init__(self) -> None:
        from llguidance import LLTokenizer

        self._vocabulary = LLTokenizer("byte")
        self._is_busy = threading.Event()
        self._started = 0.0
        self._deadline = math.inf

    def serve(self) -> None:
        status = 1
        try:
            _send("ready")
            with contextlib.suppress(EOFError, BrokenPipeError):  # the engine's process has ended
                while True:
                    self._answer(*pickle.load(sys.stdin.buffer))
            status = 0
        except MemoryError:
            status = EXPIRED
        except Exception:
            _send("failed", traceback.format_exc())
        finally:
            os._exit(status)

    def _answer(self, layouts: Any, verdicts: Any) -> None:
        self._started = time.process_time()
        self._is_busy.set()
        try:
            grammars = GrammarWriter(verdicts, self._compile).write(layouts)
        except ValueError as error:
            _send("refused", str(error), self._finish())
        else:
            for grammar in grammars:
                _send("grammar", *grammar)
            _send("written", None, self._finish())

    def _finish(self) -> bool:
        """End a request, and return whether this process may be reused: a slow one has lowered its priority."""
        self._is_busy.clear()
        return time.process_time() - self._started < QUICK_SECONDS

    def _compile(self, digest: str, grammar: str, seconds: float) -> CompileVerdict:
        _send("trying", digest, seconds)
        started = time.process_time()
        self._deadline = started + seconds
        matcher = lark.matcher(self._vocabulary, grammar)
        self._deadline = math.inf
        verdict = CompileVerdict(lark.cause(matcher) if matcher.is_error() else None, time.process_time() - started)
        _send("verdict", digest, *verdict)
        return verdict

    def watch(self, thread: threading.Thread) -> None:
        """Exit when a request runs out of CPU time, and lower the priority of one that is slow."""
        while self._is_busy.wait():
            now = time.process_time()
            if now > min(self._deadline, self._started + RUN_SECONDS):
                os._exit(EXPIRED)
            if now > self._started + QUICK_SECONDS and self._is_busy.is_set() and sys.platform == "linux":
                _lower_priority(thread.native_id or 0)
            time.sleep(WATCH_SECONDS)


def _lower_priority(thread_id: int = 0) -> None:
    """Put a thread NICENESS below the calling one. With no id it is the caller itself, and the threads it starts."""
    with contextlib.suppress(AttributeError, OSError):  # the system has no priorities, or does not let them be set
        os.setpriority(os.PRIO_PROCESS, thread_id, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)


def _limit_memory() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # the system has no such limits, or a lower one is set
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))


if __name__ == "__main__":
    _lower_priority()
    _limit_memory()
    service = _GrammarService()
    service.watch(lark.start_thread(service.serve, STACK_BYTES))
