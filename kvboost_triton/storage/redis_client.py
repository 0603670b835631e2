"""The connection to Valkey or Redis. No call waits past its deadline, and none raises."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from kvboost_triton.log import WarnOnce
from kvboost_triton.storage.threads import Background

SOCKET_SECONDS = 3
SLICE_BYTES = 1 << 18
READERS = 4  # lookups and reads at a time
RETRY_SECONDS = 2
LONGEST_PAUSE = 120
SLOW_WRITE_PAUSE = 30
PING_SECONDS = 0.1  # a lookup is several round trips


def _sending_in_slices(connection: type) -> type:
    """Return a kind of connection whose timeout is for each slice of a write. A socket's own is for the whole."""

    class Sliced(connection):
        def send_packed_command(self, command: Any, check_health: bool = True) -> None:
            parts = [memoryview(part) for part in ([command] if isinstance(command, bytes) else command)]
            slices = [part[at : at + SLICE_BYTES] for part in parts for at in range(0, len(part), SLICE_BYTES)]
            super().send_packed_command(slices, check_health)

    return Sliced


class RedisClient:
    """A client that, after a failure, answers with misses at once until a ping in the background gets through."""

    def __init__(self, url: str, seconds_to_live: int) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise RuntimeError('remote_cache_url needs redis-py: in a checkout, run pip install ".[remote]"') from None
        try:
            parts = urlsplit(url)
            self._where = f"{parts.hostname}:{parts.port or 6379}"
            timeouts = {"socket_timeout": SOCKET_SECONDS, "socket_connect_timeout": SOCKET_SECONDS}
            again = Retry(NoBackoff(), 1, (redis.ConnectionError,))  # a restart leaves dead connections behind
            self._client: Any = redis.Redis.from_url(url, retry=again, **timeouts)
            pool = self._client.connection_pool
            pool.connection_class = _sending_in_slices(pool.connection_class)
        except (ValueError, TypeError):  # their messages quote the URL
            raise ValueError(
                "remote_cache_url is malformed; write a password's / ? # and @ as %2F %3F %23 %40"
            ) from None
        queried = [value for name, values in parse_qs(parts.query).items() if "password" in name for value in values]
        self._secrets = [secret for secret in (parts.password, unquote(parts.password or ""), *queried) if secret]
        self._refusal = redis.ResponseError
        self._unauthorised = redis.AuthenticationError
        self._ttl = seconds_to_live
        self._timeout = redis.TimeoutError
        self._reader = Background("kvboost-remote-link", threads=READERS + 1)
        self._warn_once = WarnOnce()
        self._down = threading.Lock()
        self._closed = threading.Event()
        self._no_writes_until = 0.0
        self.outages = 0
        self._pause = float(RETRY_SECONDS)
        self._back_at = -math.inf
        self._call(self._client.ping, time.monotonic() + SOCKET_SECONDS)

    @property
    def up(self) -> bool:
        return not self._down.locked()

    @property
    def takes_writes(self) -> bool:
        return self.up and time.monotonic() >= self._no_writes_until

    def get(self, keys: Sequence[bytes], deadline: float) -> list[bytes | None]:
        """Read keys in one round trip."""
        return (self._call(lambda: self._client.mget(keys), deadline) if keys else None) or [None] * len(keys)

    def write(
        self, entries: Mapping[bytes, bytes], spare: Mapping[bytes, bytes], renewing: bytes | None = None
    ) -> bool:
        """Set all entries or none, and none if the key to renew has gone. `spare` ones replace nothing. It waits."""
        try:
            if not self.takes_writes or (renewing and not self._client.expire(renewing, self._ttl)):
                return False
            with self._client.pipeline() as batch:
                for key, value in {**entries, **spare}.items():
                    batch.set(key, value, ex=self._ttl, nx=key in spare)
                batch.execute()
            return True
        except self._refusal as error:  # it is full, or a replica. Reading goes on.
            self._no_writes_until = time.monotonic() + RETRY_SECONDS
            self._warn("refuses writes, so new text is not shared until it takes them again", error)
        except Exception as error:  # redis-py, ssl and the socket each have their own
            if isinstance(error, self._timeout) and sum(map(len, entries.values())) > SLICE_BYTES:
                self._no_writes_until = time.monotonic() + SLOW_WRITE_PAUSE  # reading may still work
                self._warn("takes writes too slowly, so new text is not shared for a while", error)
            else:
                self._fail(error)
        return False

    def close(self) -> None:
        self._closed.set()
        self._reader.submit(self._client.close)
        self._reader.close()

    def _call(self, work: Callable[[], Any], deadline: float) -> Any:
        """Run a command in a thread, since a socket's timeout covers neither DNS nor an answer that trickles."""
        try:
            return self._reader.submit(work).result(max(0.0, deadline - time.monotonic())) if self.up else None
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        if not self._closed.is_set() and self._down.acquire(blocking=False):
            self.outages += 1
            if isinstance(error, self._unauthorised):
                self._warn(f"cannot be used: the password is {'wrong' if self._secrets else 'missing'}", error)
            else:
                self._warn("cannot be used, and is left out until it can", error)
            self._reader.submit(self._revive)

    def _revive(self) -> None:
        """Ping until the server is back. One that then fails again is left out for longer each time."""
        relapsed = time.monotonic() - self._back_at < LONGEST_PAUSE
        pause = self._pause = min(2 * self._pause, LONGEST_PAUSE) if relapsed else RETRY_SECONDS
        while not self._closed.wait(pause):
            pause = RETRY_SECONDS
            with contextlib.suppress(Exception):
                self._client.ping()  # which connects
                started = time.monotonic()
                _ = self._client.ping()
                if time.monotonic() - started < PING_SECONDS:
                    self._back_at = time.monotonic()
                    return self._down.release()

    def _warn(self, what: str, error: Exception) -> None:
        # redis-py quotes the command that failed, and so the text or the password.
        cause = str(error).rpartition("caused error: ")[2] or "it took too long"
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        self._warn_once(what, f"the shared cache at {self._where} {what}: {cause:.200}")
