"""What moved text costs in quality: KL and accuracy against a full prefill, by strategy and ratio."""

from __future__ import annotations

import argparse
import functools
import random
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from bench import cases, models
from bench.inside import Inside
from bench.reader import Reader, divergence
from bench.timing import Row
from kvboost_triton.cli import DEFAULT_MODEL
from kvboost_triton.engine import KVBoost
from kvboost_triton.options import EngineOptions
from kvboost_triton.reuse.repair import Repair

FULL = ("full prefill", None)
Setting = tuple[str, float | None]  # a strategy, and its ratio if it has one


class Score(NamedTuple):
    recomputed: float
    kl: float
    agreement: float
    right: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a checkpoint with a chat template (%(default)s)")
    parser.add_argument("--workloads", nargs="+", choices=cases.WORKLOADS, default=list(cases.WORKLOADS))
    parser.add_argument("--cases", type=int, default=52, help="for each workload, in groups of four (%(default)s)")
    parser.add_argument("--ratios", type=float, nargs="+", default=[0.1, EngineOptions.recompute_ratio, 0.4])
    parser.add_argument("--seed", default="report", help="the defaults were chosen with --seed tune")


def _measure(reader: Reader, group: cases.Group, settings: list[Setting]) -> list[list[Score]]:
    full = reader.full(group.cases)
    outcomes = [[Score(1.0, 0.0, 1.0, reader.right(reading)) for reading in full]]
    for strategy, ratio in settings:
        options = EngineOptions.parse({"recompute_strategy": strategy, "recompute_ratio": ratio})
        readings = reader.repaired(full, Repair(reader.runner.spec, options))
        outcomes.append(
            [
                Score(reading.repaired_share, *divergence(expected, reading), reader.right(reading))
                for expected, reading in zip(full, readings, strict=True)
            ]
        )
    return outcomes


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    settings: list[Setting] = [("none", None), ("selective", None)]
    settings += [(strategy, ratio) for strategy in ("cacheblend", "query") for ratio in arguments.ratios]
    rows = []
    with KVBoost(*models.load(arguments.model, device)) as engine:
        for workload in arguments.workloads:
            found: dict[Setting, list[Score]] = defaultdict(list)
            for number in range(-(-arguments.cases // 4)):
                group = cases.WORKLOADS[workload](random.Random(f"{arguments.seed} {number}"))
                engine.reset_cache()
                for document in group.documents:
                    engine.warm(document)
                measured = Inside(engine).call(functools.partial(_measure, Reader(engine), group, settings))
                for setting, outcomes in zip([FULL, *settings], measured, strict=True):
                    found[setting] += outcomes
            for (strategy, ratio), outcomes in found.items():
                recomputed, kl, agreement, right = zip(*outcomes, strict=True)
                rows.append(
                    {
                        "workload": workload,
                        "strategy": strategy,
                        "ratio": ratio,
                        "recomputed": statistics.fmean(recomputed),
                        "KL": statistics.fmean(kl),
                        "same token": statistics.fmean(agreement),
                        "right": sum(right) if group.cases[0].answer else None,
                        "cases": len(outcomes),
                    }
                )
            print(f"{workload}: done", file=sys.stderr)
    _draw(rows, arguments.model, arguments.out / "quality.png")
    return f"{arguments.model}, moved text against a full prefill", rows


def _draw(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure(figsize=(max(7, 2.8 * len(workloads)), 5.6), layout="constrained")
    for (top, bottom), workload in zip(
        figure.subplots(2, len(workloads), sharex=True, sharey="row", squeeze=False).T, workloads, strict=True
    ):
        full, *others = (row for row in rows if row["workload"] == workload)

        def quality(row: Row) -> float:
            return 100 * (row["same token"] if row["right"] is None else row["right"] / row["cases"])

        for strategy in dict.fromkeys(row["strategy"] for row in others):
            curve = [row for row in others if row["strategy"] == strategy]
            shares = [100 * row["recomputed"] for row in curve]
            top.plot(shares, [row["KL"] for row in curve], "o-", label=strategy)
            bottom.plot(shares, [quality(row) for row in curve], "o-")
        bottom.axhline(quality(full), color="grey", linestyle="--", label="full prefill")
        top.set(title=workload, yscale="log", ylabel="KL from a full prefill")
        bottom.set(xlabel="moved tokens recomputed, %", ylim=(0, 104))
        bottom.set_ylabel("same next token, %" if full["right"] is None else "right answers, %")
    handles = [*top.get_legend_handles_labels()[0], *bottom.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside lower center", ncols=5)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)
