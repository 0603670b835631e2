"""What a request may cost on a GPU: one synchronisation for a decode step, and no compilation after load."""

import pytest

from bench.inside import Inside
from kvboost_triton import KVBoost, SpeculativeConfig
from kvboost_triton.backend import selfcheck
from tests.simulator import counts
from tests.support import families, tiny

pytestmark = pytest.mark.simulator
TEXT = tiny.tokens(70, 1)
OTHER = tiny.tokens(48, 2)
QUESTION = tiny.tokens(9, 3)
KINDS = [*tiny.ARCHITECTURES, "longrope", "phimoe", *families.ALL, *families.RECURRENT]


def model_of(kind):
    if kind == "phimoe":
        scales = {"short_mscale": 1.1, "long_mscale": 1.3}
        rope = {"rope_type": "longrope", "rope_theta": 1e4, **tiny.ROPE_TYPES["longrope"], **scales}
        return tiny.model(kind, num_local_experts=4, num_experts_per_tok=2, rope_parameters=rope)
    return families.model(kind) if kind in (*families.TEXT, *families.WRAPPERS) else tiny.model(kind)


def syncs_of(engine, count, **options):
    with counts.counting() as counted:
        engine.generate_batch([QUESTION, OTHER[:3]], count, mode="baseline", ignore_eos=True, **options)
    return counted.total("sync")


@pytest.mark.filterwarnings("ignore:this model's keys cannot be re-rotated")  # phimoe's
@pytest.mark.parametrize("kind", KINDS)
def test_a_family_has_graphs_one_sync_a_step_and_no_late_compilation(kind, late_compilations, tmp_path):
    model = model_of(kind)
    options = {"dtype": "float32", "chunk_size": 32, "num_blocks": 32, "max_batch_size": 4}
    with KVBoost.from_pretrained(tiny.saved(model, tmp_path), **options) as engine:
        assert [Inside(engine).statuses[name].state for name in ("kernels", "CUDA graphs")] == ["Triton", "on"]
        assert kind != "gpt_oss" or " 0 RoPEs" not in Inside(engine).statuses["fused modules"].state
        prompts = [TEXT, TEXT + QUESTION, QUESTION[:2]]
        results = [engine.generate(TEXT, 3), *engine.generate_batch(prompts[1:], 3)]
        assert results[1].cached_tokens >= 60
        Inside(engine).demote()
        assert engine.generate(QUESTION + TEXT + QUESTION, 1, do_sample=True, top_p=0.9).generated_tokens == 1

        syncs_of(engine, 2)  # which captures the graphs
        before = engine.paged_stats()["graph_steps"]
        assert syncs_of(engine, 4) - syncs_of(engine, 2) == 2
        assert engine.paged_stats()["graph_steps"] == before + 6
    assert late_compilations == []
    for prompt, result in zip(prompts, results, strict=True):
        families.assert_as_hf(result, model, prompt)


@pytest.mark.parametrize(
    ("engine_options", "options"),
    [
        ({}, {"do_sample": True, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}),
        ({"cuda_graphs": False}, {}),
        ({"speculative_config": SpeculativeConfig()}, {"repetition_penalty": 9.0}),  # so that no draft is right
    ],
    ids=["sampling", "eager", "speculation"],
)
def test_one_sync_a_step_with(engine_options, options, make_engine):
    engine = make_engine(**engine_options)
    syncs_of(engine, 6, **options, seed=1)
    assert syncs_of(engine, 6, **options, seed=1) - syncs_of(engine, 2, **options, seed=1) == 4


def test_a_late_compilation_would_be_seen(late_compilations, make_engine, monkeypatch):
    monkeypatch.setattr(selfcheck, "_difference", lambda device, shape: None)  # which then compiles nothing at load
    make_engine().generate(QUESTION, 1)
    assert "_sample_draw" in late_compilations
    late_compilations.clear()
