"""What makes an engine fast, whether each part is on, and why not."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple


class Status(NamedTuple):
    feature: str
    state: str
    cause: str | None = None  # of whatever is off
    expected: bool = False  # the caller has asked for that, or has no card


def table(statuses: Sequence[Status]) -> str:
    return "\n".join(f"  {feature:<20}{state}{f': {cause}' if cause else ''}" for feature, state, cause, _ in statuses)


def announce(title: str, statuses: Sequence[Status]) -> None:
    """Log the table: as a warning if the engine is slower than its caller has reason to expect."""
    slower = any(status.cause and not status.expected for status in statuses)
    logging.getLogger("kvboost_triton").log(logging.WARNING if slower else logging.INFO, f"{title}\n{table(statuses)}")
