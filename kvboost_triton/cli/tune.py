"""`kvboost-triton tune`: times the kernels' tiles on this GPU, and stores the fastest."""

from __future__ import annotations

import argparse
import functools
import time
from typing import TYPE_CHECKING

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kvboost_triton import device as devices
from kvboost_triton.backend import registry, timing
from kvboost_triton.layers.quantised_linear import PackedLinear
from kvboost_triton.loading import inspection, pretrained
from kvboost_triton.options import EngineOptions

if TYPE_CHECKING:
    from kvboost_triton.backend.tune_problems import Matrix

LAST_TILE_SECONDS = 15  # for the tile that is under way when time is up


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    device = devices.resolve(arguments.device)
    if not 0 < arguments.minutes < 1e4:
        raise ValueError(f"--minutes must be a number above 0, not {arguments.minutes}")
    if cause := obstacle(device):
        raise RuntimeError(f"there is nothing to tune: {cause}")
    from kvboost_triton.backend import tune_problems, tune_search
    from kvboost_triton.kernels import tuned

    shapes, matrices = _shapes(arguments.model) if arguments.model else tune_problems.usual(torch.bfloat16)
    path = tuned.path_of(device)
    console = Console(markup=False)
    report = Table("kernel", "tried", "gain", "tile")
    table = tuned.read(path)
    end = started + 60 * arguments.minutes - LAST_TILE_SECONDS
    with devices.using(device), torch.inference_mode(), Progress(console=console) as progress:
        todo = tune_problems.problems(shapes, matrices, device)
        bar = progress.add_task("", total=len(todo))
        for done, problem in enumerate(todo):
            progress.update(bar, description=problem.name, completed=done)
            left = end - time.monotonic()
            if left <= 0:
                report.add_row(problem.name, "0", "", "out of time")
                continue
            deadline = time.monotonic() + left / (len(todo) - done)
            if problem.name in table:  # an earlier winner has to be beaten
                problem = problem._replace(others=[table[problem.name], *problem.others])
            try:
                found = tune_search.search(
                    problem, device, functools.partial(timing.kernel_ms, device=device), deadline
                )
            except torch.OutOfMemoryError:
                report.add_row(problem.name, "0", "", "out of memory")
                continue
            table.pop(problem.name, None)
            if found.tile != problem.start:  # the default needs no entry
                table[problem.name] = found.tile
            tuned.write(path, table)  # now, so that Ctrl-C loses nothing
            tried = f"{found.tried}" + (f", {found.wrong} wrong" if found.wrong else "")
            report.add_row(problem.name, tried, f"{found.gain:.2f}x", str(found.tile or "unpacking, and cuBLAS"))
        progress.update(bar, description="done", completed=len(todo))
    console.print(report)
    print(f"Engines that start from now on use {path}." if path.exists() else "Nothing was stored.")
    return 0 if path.exists() else 1


def obstacle(device: torch.device) -> str | None:
    """Return why the kernels cannot be tuned on a device, or None if they can."""
    if devices.capability(device) is None:
        return f"the kernels need an NVIDIA GPU, and the device is {device}"
    if cause := registry.obstacle(device):
        return cause
    return "TRITON_INTERPRET is set" if registry.interpreting() else registry.missing_build_tools()


def _shapes(name: str) -> tuple[list[registry.Shape], list[Matrix]]:
    """Return the kernel shapes and quantised matrices that a model would run in 16 bits, from its config alone."""
    from kvboost_triton.backend.tune_problems import Matrix

    options = EngineOptions()
    model = pretrained.outline(name, options)
    dtype = torch.bfloat16 if model.dtype == torch.float32 else model.dtype
    packed = [linear.weights for linear in model.modules() if isinstance(linear, PackedLinear)]
    matrices = list(dict.fromkeys(Matrix(weights.shape[0], weights.shape[1], weights.encoding) for weights in packed))
    shapes = inspection.kernel_shapes(model, inspection.survey(model, model.device)[1], options)
    return [shape._replace(dtype=dtype) for shape in shapes], matrices
