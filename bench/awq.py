"""The W4A16 product beside a plain one. Targets on a card: 2.2x at 1 row, 1.8x at 16, and never under 0.9x."""

from __future__ import annotations

import argparse
import functools

import torch

from bench import models
from bench.timing import Row, interleaved
from kvboost_triton import ops
from kvboost_triton.quantised import Encoding
from kvboost_triton.timing import kernel_ms


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", nargs="+", choices=[*models.SHAPES, models.LARGE], help="default: by device")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 128, 256, 512, 2048])
    parser.add_argument("--rounds", type=int, default=3)


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    on_card = device.type == "cuda"
    chosen, dtype = models.ops_for(device), torch.float16 if on_card else torch.float32
    rows = []
    for shape in arguments.shapes or (["Qwen2.5-3B", "Llama-3-8B", models.LARGE] if on_card else ["SmolLM2-135M"]):
        config = models.config_of(shape)
        narrow, wide = config.hidden_size, config.intermediate_size
        for inputs, outputs in (narrow, narrow), (narrow, wide), (wide, narrow):
            encoding = Encoding("int4", 128 if inputs % 128 == 0 else 64, "points")
            weights = encoding.random((outputs, inputs), dtype, device)
            plain = ops.load("torch").unpack_weights(weights)
            for count in arguments.rows:
                x = torch.randn(count, inputs, dtype=dtype, device=device)
                ours = functools.partial(chosen.quantised_matmul, x, weights)
                peer = functools.partial(torch.mm, x, plain.T)
                torch.testing.assert_close(ours(), peer(), atol=1e-2, rtol=1e-2)
                timers = {
                    name: functools.partial(kernel_ms, work, device) for name, work in (("ours", ours), ("peer", peer))
                }
                ms = interleaved(timers, arguments.rounds)
                rows.append(
                    {
                        "shape": f"{shape}, {inputs} to {outputs}",
                        "rows": count,
                        "ms": ms["ours"],
                        "plain ms": ms["peer"],
                        "speed-up": ms["peer"] / ms["ours"],
                    }
                )
    return "Beside fp16 cuBLAS" if on_card else "The PyTorch reference, fp32 (no card, so no Triton kernel ran)", rows
