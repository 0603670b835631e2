"""Times attention's tiles on this card, and prints the best as rows for the table in kernels/tiles.py."""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from bench import models
from bench.kernels import Cases, KernelCase
from bench.timing import Row, Skipped, kernel_ms
from kvboost_triton import device as devices

if TYPE_CHECKING:
    from kvboost_triton.kernels.tiles import Tile, Tiles

SHAPES = {64: "SmolLM2-135M", 128: "Qwen2.5-3B", 256: "Gemma-2-9B"}
SIZES = {"prefill": [(1, 4096, 4096), (1, 16, 16384)], "decode": [(1, 1, 16384), (16, 1, 4096)]}
CHOICES = {"rows": (32, 64, 128), "keys": (16, 32, 64, 128), "warps": (4, 8), "stages": (3, 4, 5, 7)}
WORTHWHILE = 0.98  # a smaller gain is taken for noise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--head-sizes", type=int, nargs="+", choices=SHAPES, default=list(SHAPES))


def _neighbours(tile: Tile, form: str) -> Iterator[Tile]:
    for name, values in CHOICES.items():
        for value in values if name != "rows" or form == "prefill" else ():
            other = tile._replace(**{name: value})
            yield other._replace(edge_keys=min(other.edge_keys, other.keys))


def search(start: Tile, form: str, cost: Callable[[Tile], float]) -> tuple[Tile, dict[Tile, float]]:
    """Moves one setting at a time, for as long as that helps."""
    best, costs = start, {start: cost(start)}
    while True:
        costs.update({tile: cost(tile) for tile in set(_neighbours(best, form)) - costs.keys()})
        if costs[better := min(costs, key=costs.__getitem__)] >= WORTHWHILE * costs[best]:
            return best, costs
        best = better


def time_tiles(tiles: Tiles, cases: list[KernelCase], timer: Callable[[Callable[[], Any]], float]) -> float:
    """The geometric mean over the cases; infinite for tiles that do not fit the card or give a wrong answer."""
    from triton.errors import TritonError

    expected = [case.ours()[0] for case in cases]
    with (
        mock.patch("kvboost_triton.kernels.attention.attention_tiles", lambda *_: tiles),
        contextlib.suppress(TritonError),
    ):
        pairs = zip(cases, expected, strict=True)
        if all(torch.allclose(case.ours()[0], truth, atol=2e-2, rtol=2e-2) for case, truth in pairs):
            return statistics.geometric_mean(timer(case.ours) for case in cases)
    return math.inf


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    if (arch := devices.capability(device)) is None:
        raise Skipped("tiles can only be tuned on an NVIDIA card")
    from kvboost_triton.kernels.tiles import attention_tiles

    rows = []
    for size in arguments.head_sizes:
        maker = Cases(models.ops_for(device), models.config_of(SHAPES[size]), device)
        tiles, gains = attention_tiles(arch, size, maker.dtype), {}
        for form, shapes in SIZES.items():
            cases, start = [maker.attention(*shape) for shape in shapes], getattr(tiles, form)

            def cost(tile: Tile, tiles: Tiles = tiles, form: str = form, cases: list[KernelCase] = cases) -> float:
                return time_tiles(tiles._replace(**{form: tile}), cases, lambda work: kernel_ms(work, device))

            best, costs = search(start, form, cost)
            tiles, gains[f"{form} speed-up"] = tiles._replace(**{form: best}), costs[start] / costs[best]
        rows.append({"row": f"{size}: _tiles({tuple(tiles.prefill)}, {tiles.decode[1:]}),", **gains})
    return f"Rows for sm_{arch} in kernels/tiles.py. Run tests/test_machine_code.py after changing it", rows
