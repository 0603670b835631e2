"""Runs the helper processes that write and try grammars. Each request gets its own, so that none waits."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from kvboost_triton.text.grammar_writer import SCHEMA_SECONDS, CompileVerdict
from kvboost_triton.text.layouts import AnswerLayout, GrammarText
from kvboost_triton.text.schema_faults import TOO_COSTLY

MAX_IDLE = 2  # helpers that are kept, since one takes about 0.1 s to start


class Cancellation:
    """Lets one thread interrupt a compilation that another is waiting for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._interrupt: Callable[[], None] | None = None

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            if self._interrupt:
                self._interrupt()

    def check(self) -> None:
        if self._is_cancelled:
            raise CancelledError("the request has ended while its grammar was being compiled")

    @contextlib.contextmanager
    def calling(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Have `cancel` call `interrupt` during this block, which then raises `CancelledError`."""
        with self._lock:
            self.check()
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = None
            self.check()


class _TooMuchWork(ValueError):
    """The helper has run out of time or memory outside any one compilation."""


class _HelperProcess:
    """Holds one running `grammar_helper`, and exchanges messages with it."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvboost_triton.text.grammar_helper"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a stack overflow is an expected answer here, and would fill the log
            env={**os.environ, "PYTHONPATH": os.pathsep.join(str(path) or "." for path in sys.path)},
            start_new_session=True,  # Ctrl-C is for the server, which finishes the requests under way
        )
        self.owner = os.getpid()
        self.has_started = False
        self.is_reusable = False

    def ask(self, layouts: Sequence[AnswerLayout], verdicts: dict[str, CompileVerdict]) -> list[GrammarText] | None:
        """Return the grammars, or None if the process died while compiling. Adds each outcome to `verdicts`."""
        grammars = []
        unfinished: dict[str, CompileVerdict] = {}
        for kind, *fields in self._exchange((layouts, verdicts)):
            match kind, fields:
                case "ready", _:
                    self.has_started = True
                case "trying", [digest, seconds]:
                    unfinished = {digest: CompileVerdict(TOO_COSTLY, max(seconds, SCHEMA_SECONDS / 2))}
                case "verdict", [digest, cause, seconds]:
                    unfinished = {}
                    verdicts[digest] = CompileVerdict(cause, seconds)
                case "grammar", _:
                    grammars.append(GrammarText(*fields))
                case "written", [_, is_reusable]:
                    self.is_reusable = is_reusable
                    return grammars
                case "refused", [message, is_reusable]:
                    self.is_reusable = is_reusable
                    raise ValueError(message)
                case "failed", [trace]:
                    raise RuntimeError(f"the process that compiles grammars has failed:\n{trace}")
        if not self.has_started:
            raise RuntimeError(
                "the process that compiles grammars did not start. To see why, run: "
                f"{sys.executable} -m kvboost_triton.text.grammar_helper"
            )
        if not unfinished:
            raise _TooMuchWork(f"the request's schemas cannot be used: {TOO_COSTLY} them. Send fewer or smaller ones")
        verdicts.update(unfinished)
        return None

    def _exchange(self, request: Any) -> Iterator[list[Any]]:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
        while (line := self.process.stdout.readline()).endswith(b"\n"):
            yield json.loads(line)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


_idle: list[_HelperProcess] = []


def _take() -> _HelperProcess:
    """Return an idle helper process that is still alive, or start one."""
    with contextlib.suppress(IndexError):
        while True:
            helper = _idle.pop()
            if helper.owner != os.getpid():  # this process is a fork of the one that started it
                continue
            if helper.process.poll() is None:
                return helper
            helper.close()
    return _HelperProcess()


@atexit.register
def close_idle() -> None:
    """End the helpers that wait for a request."""
    while _idle:
        helper = _idle.pop()
        if helper.owner == os.getpid():
            helper.close()


def write_grammars(layouts: Sequence[AnswerLayout], cancellation: Cancellation) -> list[GrammarText]:
    """Return a grammar for each layout that is known to compile within the limits. Each schema is given as its text."""
    try:
        return _write(layouts, cancellation)
    except _TooMuchWork:
        return _write([layout.strict_only() for layout in layouts], cancellation)


def _write(layouts: Sequence[AnswerLayout], cancellation: Cancellation) -> list[GrammarText]:
    verdicts: dict[str, CompileVerdict] = {}
    while True:  # each death uses up some of the request's time, and without time nothing more is tried
        cancellation.check()
        helper = _take()
        helper.is_reusable = False
        try:
            with cancellation.calling(helper.process.kill):
                grammars = helper.ask(layouts, verdicts)
        except CancelledError:
            helper.is_reusable = False
            raise
        finally:
            if helper.is_reusable and len(_idle) < MAX_IDLE:
                _idle.append(helper)
            else:
                helper.close()
        if grammars is not None:
            return grammars
