"""The demo's scenarios and mixed traffic, on each engine in turn. Ours runs twice: exact, and with approximate reuse.

Every run starts from an empty cache. The engines that can use a text at another position are then given the
scenario's documents: that counts among their tokens computed, and not in their times.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import itertools
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bench import models, peers, plots
from bench.timing import Row
from kvboost_triton.cli.scenarios import SCENARIOS

BASELINE = "plain HF"


class Workload(NamedTuple):
    name: str
    prompts: list[str]
    documents: tuple[str, ...]
    clients: int = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"a checkpoint, or random weights in one of {', '.join(models.SHAPES)}")
    parser.add_argument("--scenarios", nargs="*", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 8, 32], help="of the mixed traffic")
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, help="default: all that are installed")
    parser.add_argument("--tokens", type=int, default=16, help="in each answer (%(default)s)")


def _workloads(tokenizer: Any, names: list[str], crowds: list[int]) -> Iterator[Workload]:
    scenarios = {}
    for name, make in SCENARIOS.items():
        texts = [
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in make().prompts
        ]
        bare = [text.removeprefix(tokenizer.bos_token) if tokenizer.encode("") else text for text in texts]
        scenarios[name] = Workload(name, bare, make().documents)
    yield from map(scenarios.__getitem__, names)
    in_turn = itertools.zip_longest(*(scenario.prompts for scenario in scenarios.values()))
    mixed = [prompt for prompts in in_turn for prompt in prompts if prompt]
    for clients in crowds:
        prompts = list(itertools.islice(itertools.cycle(mixed), max(clients, 16)))
        yield Workload(f"mixed, {clients} at once", prompts, scenarios["rag"].documents, clients)


def _reset_peak(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def _peak_gb(device: torch.device, unused: int) -> float | None:
    """Return the peak memory: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return (torch.cuda.max_memory_allocated(device) - unused) / 1e9
    with contextlib.suppress(OSError, IndexError):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    return None


def _measure(peer: peers.Peer, workload: Workload, count: int) -> tuple[Row, list[list[int]]]:
    def ask(prompt: str) -> tuple[float, float, list[int]]:
        started = time.perf_counter()
        got: list[tuple[float, int]] = []
        peer.generate(prompt, count, lambda token: got.append((time.perf_counter(), token)))
        return (
            1000 * (got[0][0] - started),
            1000 * (got[-1][0] - got[0][0]) / max(1, len(got) - 1),
            [token for _, token in got],
        )

    peer.reset()
    for document in workload.documents:
        peer.warm(document)
    started = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as clients:
        waits, gaps, answers = zip(*clients.map(ask, workload.prompts), strict=True)
    row = {
        "median first token, ms": float(np.median(waits)),
        "p95, ms": float(np.percentile(waits, 95)),
        "each next token, ms": float(np.median(gaps)),
        "tokens/s": sum(map(len, answers)) / (time.perf_counter() - started),
        "tokens computed": peer.computed(),
    }
    return row, list(answers)


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    on_gpu = device.type == "cuda"
    name = arguments.model or models.default(device)
    model, tokenizer = models.load(name, device)
    model.generation_config.eos_token_id = None
    workloads = list(_workloads(tokenizer, arguments.scenarios, arguments.clients))
    rows: list[Row] = []
    expected = dict[str, list[list[int]]]()
    failures: list[str] = []
    for peer_name in dict.fromkeys([BASELINE, *(arguments.peers or peers.installed())]):
        try:
            with contextlib.closing(peers.PEERS[peer_name](model, tokenizer)) as peer:
                # Nobody pays for first calls. With graphs, that takes every size of step.
                for workload in (
                    workloads[: None if isinstance(peer, peers.Ours | peers.Vllm) else 1]
                    if on_gpu
                    else [Workload("", ["Hi"], ())]
                ):
                    _measure(peer, workload, arguments.tokens)
                for workload in workloads:
                    peer.reset()
                    _reset_peak(device)
                    row, answers = _measure(peer, workload, arguments.tokens)
                    # The old package stops at the tokenizer's EOS, whatever the model's settings are.
                    pairs = zip(answers, expected.setdefault(workload.name, answers), strict=True)
                    same = sum(ours == theirs[: len(ours)] for ours, theirs in pairs)
                    row["peak GB"] = (
                        None if peer_name in ("vllm", "llama.cpp") else _peak_gb(device, peer.unused_bytes())
                    )
                    rows.append(
                        {"workload": workload.name, "peer": peer_name, **row, "as HF": f"{same}/{len(answers)}"}
                    )
        except Exception as error:  # another package's failure must not cost the rest of the run
            if peer_name not in peers.OTHER_PROGRAMS:
                raise
            failures.append(f"; {peer_name} failed: {error!r}")
    order = [workload.name for workload in workloads]
    rows.sort(key=lambda row: order.index(row["workload"]))
    return f"{models.describe(name, model)}, answers of {arguments.tokens} tokens{''.join(failures)}", rows


def plot(rows: list[Row]) -> Any:
    return plots.bars(rows, "workload", "peer", {"median first token, ms": "log", "tokens/s": "linear"})
