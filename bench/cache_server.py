"""Runs a Valkey or Redis server on loopback, for the benchmarks and the tests."""

from __future__ import annotations

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


@contextlib.contextmanager
def cache_server(*settings: str, port: int = 0) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """Start Valkey or Redis on loopback. Yields the process and its port."""
    if not PROGRAM:
        raise SystemExit("this needs valkey-server or redis-server: on Debian, apt-get install redis-server")
    with socket.create_server(("127.0.0.1", port)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder, *settings]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.01)
                yield process, port
            finally:
                process.kill()
