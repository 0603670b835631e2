"""Runs a quantised model that does not fit. A GPU gives its speed beside PCIe's, and a CPU only its memory."""

from __future__ import annotations

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from bench import dry_run, models
from bench.inside import Inside
from bench.timing import Row, Skipped
from kvboost_triton import device as devices
from kvboost_triton.backend.timing import wall_ms
from kvboost_triton.engine import KVBoost
from kvboost_triton.loading.memory import MemoryPlan
from kvboost_triton.options import StreamingConfig

DECODE_TOKENS = 17


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", default="Qwen2.5-32B", choices=[*models.SHAPES, models.LARGE, *models.OVERSIZED])
    parser.add_argument("--budget", type=float, default=8, help="in GiB (%(default)s)")
    parser.add_argument("--context", type=int, default=2048)


def _link_bytes_per_second(device: torch.device) -> float:
    host = devices.pinned(256 << 20, device)
    target = torch.empty_like(host, device=device)
    times = [wall_ms(lambda: target.copy_(host, non_blocking=True), device) for _ in range(7)]
    return 1000 * len(host) / statistics.median(times)


def _on_gpu(folder: str, budget: int, context: int, device: torch.device) -> tuple[MemoryPlan, int, dict[str, float]]:
    link = _link_bytes_per_second(device)
    stamps: list[float] = []
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    options = {"device": device, "num_blocks": context // 16, "streaming_config": StreamingConfig(budget)}
    with KVBoost.from_pretrained(folder, **options) as engine:
        host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        plan = Inside(engine).plan
        assert plan
        prompt = np.random.default_rng(0).integers(200, size=context - DECODE_TOKENS).tolist()
        result = engine.generate(prompt, DECODE_TOKENS, on_token=lambda token: stamps.append(time.perf_counter()))
    speed = (len(stamps) - 1) / (stamps[-1] - stamps[0])
    figures = {
        "host GB, the whole process's peak at load": host / 1e9,
        "first token, ms": result.ttft_ms,
        "tokens/s": speed,
        "link GB/s": link / 1e9,
        "share of the link": speed * plan.bytes_per_pass / link,
    }
    if plan.expert_slots:  # weights of zeros choose the same experts for every token, which then always hit
        del figures["share of the link"]
        figures["tokens/s, with every expert in a slot"] = figures.pop("tokens/s")
        figures["tokens/s, adding the link's time for none in a slot"] = 1 / (1 / speed + plan.bytes_per_pass / link)
    return plan, torch.cuda.max_memory_reserved(device), figures


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    budget = int(arguments.budget * 2**30)
    on_gpu = device.type == "cuda"
    with tempfile.TemporaryDirectory() as folder:
        size = dry_run.write_checkpoint(Path(folder), models.config_of(arguments.shape))
        if on_gpu and size > (host := devices.free_bytes(torch.device("cpu"))):
            raise Skipped(f"the model has {size / 1e9:.0f} GB, and the host {host / 1e9:.0f}")
        if on_gpu:
            plan, peak, measured = _on_gpu(folder, budget, arguments.context, device)
        else:
            plan, peak, *_ = dry_run.on_meta(Path(folder), budget, arguments.context)
            measured = {}
    figures = {
        "checkpoint GB": size / 1e9,
        f"layers resident, of {plan.layers}": plan.layers - len(plan.streamed),
        **({f"slots, for {plan.host_experts.total} experts": plan.expert_slots} if plan.expert_slots else {}),
        "GB moved a token, at most": plan.bytes_per_pass / 1e9,
        "device GiB, planned": plan.device_bytes / 2**30,
        "device GiB, peak": peak / 2**30,
        **measured,
    }
    where = "" if on_gpu else ", on the meta device (no GPU, so no speed)"
    title = f"{arguments.shape}, quantised, in {arguments.budget} GiB, {arguments.context} tokens{where}"
    return title, [{"measure": name, "value": value} for name, value in figures.items()]
