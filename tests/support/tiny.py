"""Tiny random models, and transformers' own answers to hold ours against."""

import contextlib
import importlib.util
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.inside import Inside
from bench.models import byte_tokenizer
from kvboost_triton import device as devices
from tests.simulator import settings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SIMULATED = settings.ACTIVE and DEVICE.type == "cuda"
TOKENIZER = byte_tokenizer()
VOCABULARY = 260
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
OLD_GPU = DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
needs_kernels = pytest.mark.skip(reason="the kernels need sm_80 or newer") if OLD_GPU else needs_triton
real_size = pytest.mark.slow  # for a test that builds a real model's shape, if only on the meta device


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def not_simulated(reason):
    return pytest.mark.skipif(SIMULATED, reason=f"not on the simulated GPU: {reason}")


BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # large, so that the output depends strongly on every key
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_EXPERTS = {"num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, **_EXPERTS},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8, **_MIXED},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 8, **_MIXED},
    "phi": {"partial_rotary_factor": 0.5},
    "phi3": {"sliding_window": 24, "partial_rotary_factor": 0.75},
    "stablelm": {"partial_rotary_factor": 0.25},
    "olmo2": {},
    "granite": {"attention_multiplier": 0.3, "logits_scaling": 2.0, "residual_multiplier": 0.7},
    "smollm3": {"no_rope_layers": [1, 0]},
}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 512}
ROPE_TYPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": _SCALED,
    "llama3": {**_SCALED, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": {**_SCALED, "short_factor": [1.0, 1.5] * 4, "long_factor": [4.0, 7.0] * 4},
}


def model(kind, **changes):
    """A model of an architecture, or a Llama with a RoPE type."""
    if kind in ROPE_TYPES:
        changes = {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **ROPE_TYPES[kind]}, **changes}
    settings = {**BASE, **ARCHITECTURES.get(kind, {}), **changes}
    config = AutoConfig.for_model("llama" if kind in ROPE_TYPES else kind, **settings)
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    return built.to(DEVICE).eval()


def varied(kind, **changes):
    """A model with norms and biases that are not all ones or zeros."""
    built = model(kind, **changes)
    for weight in built.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) / 4
    return built


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1, 256, count).tolist()


def hf_generate(model, prompt, count, **options):
    ids = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, **options}
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)[
        0, len(prompt) :
    ].tolist()


@torch.no_grad()
def hf_logits(model, prompt):
    return model(torch.tensor([prompt], device=model.device), use_cache=False).logits[0, -1].float().cpu()


def assert_as_hf(result, model, prompt, count):
    assert result.exact
    assert result.output_token_ids == hf_generate(model, prompt, count)
    torch.testing.assert_close(torch.from_numpy(result.first_token_logits), hf_logits(model, prompt), atol=2e-4, rtol=0)


def assert_sound(store, held):
    """Recount every page's holders. `held` has the page lists of the requests."""
    pool = store.pages
    chunks = list(store.index.chunks.values())
    for counts, lists in (pool.requests, held), (pool.chunks, [chunk.pages for chunk in chunks]):
        assert {page: counts[page] for page in np.flatnonzero(counts)} == Counter(
            page for pages in lists for page in pages
        )
    assert pool.free == ((pool.requests == 0) & (pool.chunks == 0)).sum()
    assert pool.idle == ((pool.requests == 0) & (pool.chunks > 0)).sum()
    for chunk in chunks:
        assert chunk in chunk.parent.children
        assert chunk.parent.parent is None or chunk.parent in store.index
        assert chunk.pages or any(chunk in tier for tier in store.tiers)
    if windows := store.window_pages:
        mapped = windows.table >= 0
        assert len(set(windows.table[mapped])) == mapped.sum() == windows.layout.window_pages - windows.free
        assert {*windows.passed, *windows.kept} == set(np.flatnonzero(mapped & (windows.holders == 0)))
        assert all(mapped[page] and pool.requests[page] for page in np.flatnonzero(windows.holders))
        assert all(mapped[chunk.pages].all() for chunk in chunks if chunk.resident)
        assert not (mapped & (pool.requests == 0) & (pool.chunks == 0)).any()
    assert store.in_memory == {chunk for chunk in chunks if chunk.pages or chunk in store.host}
    on_host = store.host.read([chunk for chunk in chunks if chunk in store.host])
    assert sum(len(view) for packed in on_host for view in packed.views) == store.host.arena.used
    assert store.host.arena.used <= store.host.arena.capacity


def saved(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def overlap_steps(monkeypatch, overlap=True):
    """Have each step launched before the last one's result is read, or never, whatever the device and its speed."""
    monkeypatch.setattr(devices.Download, "under_way", overlap)


def eager_layers(engine):
    """For hooks, which a graph's replay would pass by."""
    Inside(engine).runner.graphs = None
    return Inside(engine).module.model.layers


def assert_idle(engine):
    assert engine.paged_stats()["active_blocks"] == 0
    engine.flush()
    inside = Inside(engine)
    assert not inside.scheduler.busy
    inside.call(lambda: assert_sound(inside.store, []))
    if inside.runner.spec.states:
        assert sorted(inside.cache.hybrid.free_indices) == list(range(inside.pool.states.max_states))


@contextlib.contextmanager
def watching_steps(engine, before=lambda number: None):
    """Yields a list that gets each step's rows. `before` runs in the scheduler's thread, ahead of each step."""
    runner = Inside(engine).runner
    steps = []
    original = runner.forward

    def step(parts, *rest):
        before(len(steps))
        steps.append([part.positions.tolist() for part in parts])
        return original(parts, *rest)

    runner.forward = step
    try:
        yield steps
    finally:
        del runner.forward


@contextlib.contextmanager
def paused(engine, at_step):
    """Holds the scheduler ahead of a step until the block ends. Yields a function that waits for it to get there."""
    reached = threading.Event()
    resume = threading.Event()

    def before(number):
        if number == at_step:
            reached.set()
            resume.wait(60)

    with watching_steps(engine, before):
        try:
            yield lambda: reached.wait(60)
        finally:
            resume.set()
