"""A real server process on loopback."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

COMMAND = sys.executable, "-m", "kvboost_triton.server"


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str  # without /v1
    log: Path


@contextlib.contextmanager
def serving(*flags: object, command: Sequence[str] = COMMAND, **environment: str) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        arguments = [*command, "--port", "0", *map(str, flags)]
        process = subprocess.Popen(arguments, stdout=file, stderr=file, env={**os.environ, **environment})
        try:
            while not (found := re.search(r"at http://\S+:(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Server(process, f"http://127.0.0.1:{found[1]}", log)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
