"""Times peers in turn, so that a change in the machine's speed falls on all of them alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

Row: TypeAlias = dict[str, Any]


class Skipped(Exception):
    """A benchmark cannot run on this machine. It holds the cause."""


def interleaved(peers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Return the median of each peer's own measurement. One more round comes first, and is thrown away."""
    names = list(peers)
    measured: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            measured[name].append(peers[name]())
    return {name: statistics.median(values[1:]) for name, values in measured.items()}


@torch.inference_mode()
def plain_first_token(model: Any, tokens: list[int], cache: Any = None) -> int:
    """Do the least that transformers can for a first token: one forward pass, without generate()."""
    ids = torch.tensor([tokens], device=model.device)
    return int(model(ids, None, None, cache, logits_to_keep=1).logits[0, -1].argmax())
