"""Texts to reuse at another position, and what transformers makes of the same blend of cached and fresh KV."""

import numpy as np
import torch

from bench.inside import Inside
from kvboost_triton.results import Origin
from tests.support import tiny

A = tiny.tokens(100, 1)
B = tiny.tokens(70, 2)
C = tiny.tokens(90, 3)
UNREPAIRED = {"recompute_strategy": "none", "overlap_k": 0}


def warmed(engine, *texts):
    Inside(engine).poison()
    for text in texts or (A, B, C):
        engine.warm(text)
    return engine


def assert_close_to_hf(result, model, prompt):
    assert result.output_token_ids == tiny.hf_generate(model, prompt, result.generated_tokens)
    expected = tiny.hf_logits(model, prompt)
    torch.testing.assert_close(torch.from_numpy(result.first_token_logits), expected, atol=2e-4, rtol=0)


def repaired(result):
    return np.flatnonzero(result.prompt_origins == Origin.REPAIRED).tolist()


def blended_logits(model, prompt, sources, fresh):
    """transformers' own forward pass, with the keys and values outside `fresh` taken from each text read alone."""
    stored = {}
    hooks = []
    projections = [linear for name, linear in model.named_modules() if name.endswith(("k_proj", "v_proj"))]
    for start, text in sources:  # before RoPE, so they stand anywhere
        hooks = [
            linear.register_forward_hook(lambda m, _, out, at=start: stored.update({(m, at): out}))
            for linear in projections
        ]
        tiny.hf_logits(model, text)
        [hook.remove() for hook in hooks]

    def blend(module, _, out):
        mixed = out.clone()
        for start, text in sources:
            mixed[:, start : start + len(text)] = stored[module, start]
        mixed[:, fresh] = out[:, fresh]
        return mixed

    hooks = [linear.register_forward_hook(blend) for linear in projections]
    logits = tiny.hf_logits(model, prompt)
    [hook.remove() for hook in hooks]
    return logits
