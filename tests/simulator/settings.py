"""Describes the simulated GPU. The settings travel in the environment, so that child processes get the same GPU."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

VARIABLE = "KVBOOST_SIMULATOR"
ACTIVE = VARIABLE in os.environ
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvboost-triton-simulator"


class Architecture(NamedTuple):
    processors: int
    shared_bytes: int  # for one block


ARCHITECTURES = {
    75: Architecture(40, 65_536),  # T4
    80: Architecture(108, 166_912),  # A100
    86: Architecture(82, 101_376),  # RTX 3090
    89: Architecture(128, 101_376),  # RTX 4090
    90: Architecture(132, 232_448),  # H100
    100: Architecture(148, 232_448),  # B200
    120: Architecture(170, 101_376),  # RTX 5090
}


@dataclass
class Settings:
    arch: int = 86
    gpus: int = 1
    report: bool = False
    # A test may change the rest while it runs.
    memory: int = 8 << 30
    pinning: bool = True  # whether the driver agrees to pin host memory
    replay_ms: float = 0
    dry: bool = False
    failed_capture_keeps_pool: bool = True  # as in torch 2.11. Later releases leave the graph's pool by themselves


SETTINGS = Settings(**json.loads(os.environ.get(VARIABLE, "{}")))
ARCHITECTURE = ARCHITECTURES[SETTINGS.arch]
