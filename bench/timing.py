"""Times peers in turn, so that a change in the machine's speed falls on all of them alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]


class Skipped(Exception):
    """A benchmark cannot run on this machine. It holds the cause."""


def interleaved(peers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each peer's own measurement. One more round comes first, and is thrown away."""
    names = list(peers)
    measured: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            measured[name].append(peers[name]())
    return {name: statistics.median(values[1:]) for name, values in measured.items()}
