"""Compiles every launch that the engine makes at real models' shapes, and prints what came of it as JSON.

TRITON_INTERPRET=0 python -m tests.kernels.real_shapes 86
"""

import json
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from bench.models import config_of
from kvboost_triton import ops, selfcheck
from kvboost_triton.model import probes
from kvboost_triton.model.paged import PagedModel, Rows
from kvboost_triton.options import EngineOptions
from tests.kernels import machine_code

MODELS = {"Qwen2.5-3B": torch.bfloat16, "Llama-3-8B": torch.float16, "Gemma-2-9B": torch.bfloat16}
# Each sequence as (tokens cached, tokens new). Triton specialises on 1 and on multiples of 16.
STEPS = [
    [(0, 1)],
    [(0, 16)],
    [(0, 2048)],
    [(15, 1)],
    [(31_000, 17)],
    [(5000, 1)] * 16,
    [(100, 1), (7, 1), (16, 1), (300, 333), (0, 2)],
]


def serve(paged):
    for step in STEPS:
        parts = []
        for cached, new in step:
            positions = np.arange(cached, cached + new, dtype=np.int32)
            parts.append(Rows(positions % 100, positions, range((cached + new) // 16 + 1), True))
        paged.step(parts)
    for tokens in 1, 7, 15:
        paged.copy_page(3, 4, tokens)
    for tokens in 1, 16, 3001:
        positions = np.arange(tokens, dtype=np.int32)
        paged.move(positions, positions + 4000, positions, False)
        rows = Rows(positions % 100, positions + 16, range(200))
        probes.deviation(paged, rows, positions % 2 == 0)
        rows = Rows(positions[-33:] % 100, positions[-33:] + 16, range(200))
        probes.attention_mass(paged, rows, np.arange(tokens + 16) % 3 == 0, min(tokens, 32), [0, 1])


def main(arch):
    machine_code.use_card(arch)
    report = {}
    for name, dtype in MODELS.items():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config_of(name, num_hidden_layers=2), dtype=dtype)
        paged = PagedModel(model.eval(), EngineOptions(backend="torch"))
        paged.allocate(4096)
        paged.ops = ops.load("triton")
        with machine_code.compiling() as at_start:
            for shape in paged.shapes:
                selfcheck.run(paged.ops, ops.load("torch"), torch.device("cpu"), shape)
        with machine_code.compiling() as in_service:
            serve(paged)
        report[name] = {
            "kernels": [machine_code.measure(*entry) for entry in in_service.values()],
            "compiled_late": [binary.name for key, (binary, _) in in_service.items() if key not in at_start],
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
