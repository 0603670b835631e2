"""A real Valkey or Redis server on loopback, for the shared tier."""

import contextlib
import os

import pytest

from bench.cache_server import PROGRAM, cache_server

PASSWORD = "open sesame"
REMOTE = pytest.param("remote", marks=pytest.mark.slow)  # for a matrix over tiers, since it starts a server


class Shared:
    def __init__(self, process, port):
        self.process = process
        self.port = port
        self.url = f"redis://:open%20sesame@127.0.0.1:{port}"
        self.client = pytest.importorskip("redis").Redis.from_url(self.url)

    def round_trips(self):
        return self.client.info("commandstats").get("cmdstat_mget", {"calls": 0})["calls"]


@contextlib.contextmanager
def running():
    pytest.importorskip("redis")
    if not PROGRAM and not os.environ.get("CI"):
        pytest.skip("needs valkey-server or redis-server")
    with cache_server("--requirepass", PASSWORD) as started, (server := Shared(*started)).client:
        yield server
