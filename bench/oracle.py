"""Quantises a real model with autoawq, and compares our logits with those of autoawq's own layers."""

from __future__ import annotations

import argparse
import tempfile
from typing import Any
from unittest import mock

import torch

from bench import tiers
from bench.timing import Row
from kvboost_triton.cli import DEFAULT_MODEL
from kvboost_triton.engine import KVBoost

PROMPTS = "The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return", "Water boils when it is"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="(%(default)s)")
    parser.add_argument("--group", type=int, default=64)


def _quantise(name: str, group: int, folder: str) -> tuple[Any, Any]:
    from awq.models.llama import LlamaAWQForCausalLM
    from awq.modules.linear import gemm
    from transformers import AutoModelForCausalLM, AutoTokenizer

    gemm.TRITON_AVAILABLE = False
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    wrapped = LlamaAWQForCausalLM(model, "llama", False, model.config, None, None)
    settings = {"w_bit": 4, "q_group_size": group, "zero_point": True, "version": "GEMM"}
    samples = [tokenizer.encode(text)[:128] for text in tiers.texts()["prose and code"][:2]]
    # Its search restores weights from a snapshot made with .cpu(), which on a CPU is no copy.
    with mock.patch.object(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu", copy=True)):
        wrapped.quantize(tokenizer, settings, calib_data=samples, max_calib_seq_len=128, apply_clip=False)
    for weight in model.parameters():
        weight.data = weight.data.half()
    wrapped.save_quantized(folder)
    tokenizer.save_pretrained(folder)
    return model.cpu().eval(), tokenizer


@torch.no_grad()
def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        theirs, tokenizer = _quantise(arguments.model, arguments.group, folder)
        with KVBoost.from_pretrained(folder, dtype="float16", device=device) as engine:
            for prompt in PROMPTS:
                ids = torch.tensor([tokenizer.encode(prompt)])
                result = engine.generate(prompt, 8)
                expected = theirs(ids).logits[0, -1].double()
                got = torch.tensor(result.first_token_logits).double()
                answer = theirs.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :].tolist()
                kl = expected.softmax(-1) @ (expected.log_softmax(-1) - got.log_softmax(-1))
                rows.append(
                    {
                        "answer": repr(result.output_text),
                        "same 8 tokens": answer == result.output_token_ids,
                        "largest logit": float(expected.abs().max()),
                        "largest difference": float((got - expected).abs().max()),
                        "KL": float(kl),
                    }
                )
    return f"{arguments.model} in AWQ, fp16, beside autoawq", rows
