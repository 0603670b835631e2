"""A folder of chunk files that several processes share, within one budget of bytes.

No link inside it is followed, since a link could lead a write to any file of the user's. Its own path may be one.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

import filelock

CHUNK_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.safetensors")
LOCK = ".kvboost-lock"
LEDGER = ".kvboost-ledger"
UNFINISHED = ".kvboost-unfinished"
LOCK_SECONDS = 10
_LEDGER = struct.Struct("<QQ")  # the bytes in use, and how many changes have been made
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)  # nor wait for a pipe
_UTIME_FOLLOWS = os.utime not in os.supports_follow_symlinks  # where it cannot help it


def _existing(path: str, flags: int) -> int:
    return os.open(path, flags | _NO_FOLLOW)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | _NO_FOLLOW | os.O_CREAT, 0o600)


def _refuse_link(path: Path) -> None:
    """Raise OSError unless a file that is written in place is absent, or is a plain file with no other name."""
    with contextlib.suppress(FileNotFoundError):
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise OSError(f"{path} is a link or no plain file, and may lead out of the folder: remove it")


class Folder:
    """Writes and removes files under a lock. They appear by a rename, so readers need no lock.

    The ledger is raised before a write, so a crash can only leave it too high, and a recount mends that.
    A file's modification time says when it was last used, and the oldest are evicted first.
    """

    def __init__(self, path: Path, budget: int) -> None:
        self.path = path
        self._budget = budget
        self._lock = filelock.FileLock(path / LOCK, timeout=LOCK_SECONDS, mode=0o600)
        self._known_changes = -1
        self._too_old = 0  # a file used no later than this has been found not to fit
        self._refuse_open_folder(ValueError)

    def prepare(self) -> bool:
        """Make the folder, and bring it within the budget. Returns whether a write had been left unfinished."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            interrupted = os.path.lexists(self.path / UNFINISHED)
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
        target = self.path / name
        unfinished = self.path / UNFINISHED
        if used_ns <= self._too_old or len(data) + _LEDGER.size > self._budget:
            return False
        if not self.path.exists():
            self.prepare()
        with self._locked():
            if target.exists() and not target.is_symlink():  # the rename replaces a link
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
                unfinished.unlink(missing_ok=True)
                with open(unfinished, "xb", opener=_private) as file:
                    file.write(data)
                os.utime(unfinished, ns=(used_ns, used_ns), follow_symlinks=_UTIME_FOLLOWS)
                unfinished.rename(target)
                total += len(data)
            finally:
                unfinished.unlink(missing_ok=True)
                self._note(total)
        return True

    def touch(self, times: dict[str, int]) -> None:
        for name, used_ns in times.items():
            with contextlib.suppress(OSError):
                os.utime(self.path / name, ns=(used_ns, used_ns), follow_symlinks=_UTIME_FOLLOWS)

    def remove(self, names: list[str]) -> None:
        with self._locked():
            total = self.ledger()[0]
            for path in (self.path / name for name in names):
                with contextlib.suppress(FileNotFoundError):
                    status = path.lstat()
                    path.unlink()
                    total -= status.st_size if stat.S_ISREG(status.st_mode) else 0
            self._note(max(total, 0))

    def ledger(self) -> tuple[int, int]:
        try:
            with open(self.path / LEDGER, "rb", opener=_existing) as file:
                return _LEDGER.unpack(file.read(_LEDGER.size + 1) or b"")
        except (OSError, struct.error):
            return 0, 0

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock. The folder is checked each time, since it may have been changed or made again."""
        self._refuse_open_folder(PermissionError)
        _refuse_link(self.path / LOCK)
        with self._lock:
            _refuse_link(self.path / LEDGER)
            yield

    def _refuse_open_folder(self, kind: type[Exception]) -> None:
        try:
            mode = self.path.stat().st_mode
        except OSError:  # it is yet to be made, or its first use will say what is wrong
            return
        if os.name == "posix" and stat.S_ISDIR(mode) and mode & stat.S_IWOTH:
            raise kind(
                f"anyone can write to the cache folder {self.path}, and so change the model's answers: "
                "run chmod o-w on it, or give disk_cache_dir a new folder inside it, which is then made private"
            )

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
                if CHUNK_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    yield status.st_mtime_ns, status.st_size, entry.path
