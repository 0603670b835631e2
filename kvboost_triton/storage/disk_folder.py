"""A folder of chunk files that several processes share, within one budget of bytes."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import filelock

CHUNK_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.safetensors")
LOCK, LEDGER, UNFINISHED = ".kvboost-lock", ".kvboost-ledger", ".kvboost-unfinished"
LOCK_SECONDS = 10
_LEDGER = struct.Struct("<QQ")  # the bytes in use, and how many changes have been made


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


class Folder:
    """Writes and removes files under a lock. They appear by a rename, so readers need no lock.

    The ledger is raised before a write, so a crash can only leave it too high, and a recount mends that.
    A file's modification time says when it was last used, and the oldest are evicted first.
    """

    def __init__(self, path: Path, budget: int) -> None:
        self.path, self._budget = path, budget
        self._lock = filelock.FileLock(path / LOCK, timeout=LOCK_SECONDS, mode=0o600)
        self._known_changes = -1
        self._too_old = 0  # a file used no later than this has been found not to fit

    def prepare(self) -> bool:
        """Make the folder, and bring it within the budget. Returns whether a write had been left unfinished."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock:
            interrupted = (self.path / UNFINISHED).exists()
            (self.path / UNFINISHED).unlink(missing_ok=True)
            self._note(self._evict(self._budget, self._budget, 1 << 63), by_surprise=True)
        return interrupted

    def has_changed(self) -> bool:
        """Whether files may have come or gone since the last `listing`, other than those that we named."""
        # Our own writer counts a change just before it records it, and may go on while the ledger is read.
        return not self._known_changes - 1 <= self.ledger()[1] <= self._known_changes

    def listing(self) -> set[str]:
        self._known_changes = self.ledger()[1]  # a writer raises it after its rename, so no file slips through
        return set(os.listdir(self.path)) - {LOCK, LEDGER, UNFINISHED}  # noqa: PTH208

    def names(self, prefix: str) -> list[str]:
        """The chunk files whose names begin so."""
        return [path.name for path in self.path.glob(f"{prefix}*") if CHUNK_NAME.fullmatch(path.name)]

    def write(self, name: str, data: bytes, used_ns: int) -> bool:
        """Add a file. False if there is no room without evicting files that were used later."""
        target, unfinished = self.path / name, self.path / UNFINISHED
        if used_ns <= self._too_old or len(data) + _LEDGER.size > self._budget:
            return False
        if not self.path.exists():
            self.prepare()
        with self._lock:
            if target.exists():
                return True
            total = self.ledger()[0]
            if evicting := not total or total + len(data) > self._budget:
                # A recount reads the whole folder, so it makes room for more than this file.
                total = self._evict(self._budget - len(data), self._budget * 9 // 10, used_ns)
            fits = total + len(data) <= self._budget
            self._note(total + len(data) if fits else total, by_surprise=evicting)
            if not fits:
                self._too_old = used_ns
                return False
            try:
                with open(unfinished, "wb", opener=_private) as file:
                    file.write(data)
                os.utime(unfinished, ns=(used_ns, used_ns))
                unfinished.rename(target)
                total += len(data)
            finally:
                unfinished.unlink(missing_ok=True)
                self._note(total)
        return True

    def touch(self, times: dict[str, int]) -> None:
        for name, used_ns in times.items():
            with contextlib.suppress(OSError):
                os.utime(self.path / name, ns=(used_ns, used_ns))

    def remove(self, names: list[str]) -> None:
        with self._lock:
            total = self.ledger()[0]
            for path in (self.path / name for name in names):
                with contextlib.suppress(FileNotFoundError):
                    size = path.stat().st_size
                    path.unlink()
                    total -= size
            self._note(max(total, 0))

    def ledger(self) -> tuple[int, int]:
        try:
            return _LEDGER.unpack((self.path / LEDGER).read_bytes())
        except (OSError, struct.error):
            return 0, 0

    def _note(self, total: int, by_surprise: bool = False) -> None:
        changes = self.ledger()[1]
        if changes == self._known_changes and not by_surprise:
            self._known_changes += 1
        with open(self.path / LEDGER, "r+b", opener=_private) as file:
            file.write(_LEDGER.pack(total, (changes + 1) % (1 << 64)))
            file.truncate()

    def _evict(self, limit: int, goal: int, before_ns: int) -> int:
        """Recount. If that is over `limit`, remove files used before a time, down to `goal`. Returns what is left."""
        files = list(self._files())
        total = _LEDGER.size + sum(size for _, size, _ in files)
        for used_ns, size, path in sorted(files) if total > limit else ():
            if total <= min(limit, goal) or used_ns >= before_ns:
                break
            Path(path).unlink(missing_ok=True)
            total -= size
        return total

    def _files(self) -> Iterator[tuple[int, int, str]]:
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                if CHUNK_NAME.fullmatch(entry.name) and entry.is_file():
                    yield entry.stat().st_mtime_ns, entry.stat().st_size, entry.path
