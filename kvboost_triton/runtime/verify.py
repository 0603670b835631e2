"""Checks that answers are the same with and without the cache."""

from __future__ import annotations

import torch

from kvboost_triton.results import GenerationResult, PromptCheck

SAMPLE_PROMPTS = (
    "A lighthouse keeper writes down the wind, the tide and every passing ship. " * 12 + "The reason for this is",
    "def mean(values):\n    return sum(values) / len(values)\n\n\ndef variance(values):\n",
)


def compare(plain: GenerationResult, cached: GenerationResult) -> PromptCheck:
    """Compare an answer from the cache with one without it: their tokens, and the KL divergence of the first."""
    expected = torch.tensor(plain.first_token_logits).double().log_softmax(-1)
    got = torch.tensor(cached.first_token_logits).double().log_softmax(-1)
    kl = float(torch.nn.functional.kl_div(got, expected.exp(), reduction="sum"))
    return PromptCheck(plain.output_token_ids == cached.output_token_ids, max(kl, 0.0), cached.kv_reuse_ratio)
