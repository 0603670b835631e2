"""Layers streamed from the host, and the plan behind them."""

import gc
import re
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from bench import dry_run, models
from bench.inside import Inside
from kvboost_triton import KVBoost, StreamingConfig
from kvboost_triton.cli import main
from kvboost_triton.hf import skeleton
from kvboost_triton.loading import memory
from kvboost_triton.options import EngineOptions
from tests.support import tiny

PROMPT = tiny.tokens(70)
ALL = StreamingConfig(keep_first_k=0)


@pytest.fixture(scope="module")
def deep():
    return tiny.model("llama", num_hidden_layers=7)


def assert_same_bits(ours, theirs):
    assert ours.output_token_ids == theirs.output_token_ids
    assert np.array_equal(ours.first_token_logits, theirs.first_token_logits)
    assert ours.logprobs == theirs.logprobs


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral", "phi"])
@pytest.mark.parametrize(("dtype", "first", "last"), [("float32", 0, 0), ("bfloat16", 1, None), ("float32", 1, 1)])
def test_streamed_equals_resident_bit_for_bit(kind, dtype, first, last, make_engine):
    model = tiny.model(kind, tie_word_embeddings=kind == "gemma2")
    for weight in model.parameters():  # so that the resident engine shares them, and does not merge them
        weight.data = weight.data.to(getattr(torch, dtype))
    before = {name: weight.data_ptr() for name, weight in model.named_parameters()}
    streamed = make_engine(model, streaming_config=StreamingConfig(None, first, last), cuda_graphs=False)
    resident = make_engine(model, cuda_graphs=False)
    for prompts in [PROMPT], [[*PROMPT, 5], [1, 2, 3]]:
        for pair in zip(
            *(engine.generate_batch(prompts, 5, logprobs=2) for engine in (streamed, resident)), strict=True
        ):
            assert_same_bits(*pair)
    assert streamed.cache_stats()["cached_tokens"] == len(PROMPT)
    assert before == {name: weight.data_ptr() for name, weight in model.named_parameters()}


def test_one_copy_a_layer_for_a_whole_batch_and_prefetch_runs_on(deep, make_engine):
    engine = make_engine(deep, streaming_config=StreamingConfig(keep_first_k=1, keep_last_k=1))
    engine.generate([1], 1)
    inside = Inside(engine)
    with mock.patch.object(inside.streamer.streams, "copy", wraps=inside.streamer.streams.copy) as copy:
        engine.generate_batch([tiny.tokens(9, seed) for seed in range(4)], 3)
    layers = [layer.host.data_ptr() for layer in inside.streamer._layers]
    assert [call.args[1].data_ptr() for call in copy.call_args_list] == 3 * (layers[2:] + layers[:2])
    assert inside.module.model.embed_tokens.weight.is_cpu


@pytest.mark.gpu_path
@pytest.mark.parametrize("layer", [0, 3, 6])
def test_a_pass_that_is_cut_short_and_a_cancelled_request(layer, deep, make_engine):
    engine = make_engine(deep, streaming_config=ALL, prefill_chunk_size=20)
    mlp = Inside(engine).module.model.layers[layer].mlp
    with mlp.register_forward_hook(lambda *args: 1 / 0), pytest.raises(ZeroDivisionError):
        engine.generate(PROMPT, 2)
    with tiny.paused(engine, 1) as reached:
        generation = engine.submit(PROMPT, 2)
        reached()
        generation.cancel()
    assert generation.result().finish_reason == "cancelled"
    tiny.assert_as_hf(engine.generate(PROMPT, 4), deep, PROMPT, 4)


@pytest.mark.parametrize(("free_tokens", "moves"), [(50, True), (400, False)])
def test_repair_adds_no_pass_that_costs_more_than_it_saves(free_tokens, moves, deep, make_engine, monkeypatch):
    monkeypatch.setattr("kvboost_triton.loading.memory.FLOPS_PER_LINK_BYTE", free_tokens // 2)
    engine = make_engine(deep, streaming_config=ALL)
    document = tiny.tokens(500, 1)
    engine.warm(document)
    result = engine.generate([9, *document, *PROMPT[:20]], 1, approximate_reuse=True)
    assert (result.cached_tokens > 350, engine.cache_stats()["probed_tokens"] > 0) == (moves, moves)
    assert result.exact != moves


def test_the_plan_keeps_as_many_layers_as_fit_and_spreads_them(deep):
    def plan(budget):
        with KVBoost(deep, tiny.TOKENIZER, num_blocks=8, streaming_config=StreamingConfig(budget)) as engine:
            return Inside(engine).plan

    with pytest.raises(ValueError, match="too small") as refusal:
        plan(1000)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    with pytest.raises(ValueError, match="too small"):
        plan(least - 1)
    layer = plan(least).bytes_per_pass // 7
    assert plan(least + 3 * layer - 1).streamed == (0, 1, 2, 4, 5)
    assert plan(least + 3 * layer).streamed == (0, 1, 3, 5)
    assert plan(least + 5 * layer).streamed == ()


def test_a_gpu_that_is_too_small_streams_by_itself(deep, make_engine, monkeypatch, tmp_path):
    deep.save_pretrained(tmp_path)
    tiny.TOKENIZER.save_pretrained(tmp_path)
    with KVBoost(deep, tiny.TOKENIZER, num_blocks=8, streaming_config=ALL) as engine:
        least = Inside(engine).plan.device_bytes
    monkeypatch.setattr("kvboost_triton.device.has_own_memory", lambda device: True)
    monkeypatch.setattr("kvboost_triton.device.free_bytes", lambda device: least)
    monkeypatch.setattr("kvboost_triton.loading.memory._is_on_device", lambda model, device: False)
    with KVBoost.from_pretrained(tmp_path, num_blocks=8) as engine:
        assert len(Inside(engine).plan.streamed) == 7
        tiny.assert_as_hf(engine.generate(PROMPT, 3), deep, PROMPT, 3)


@tiny.needs("humanfriendly")
@pytest.mark.parametrize("value", [{"keep_first_k": -1}, {"vram_budget_bytes": "plenty"}, {"vram_budget_bytes": 0}])
def test_a_bad_config_is_named(value):
    with pytest.raises(ValueError, match=next(iter(value))):
        StreamingConfig(**value)


@tiny.needs("humanfriendly")
def test_doctor_plans_from_the_config_alone(tmp_path, capsys):
    dry_run.write_config(tmp_path, models.config_of("Qwen2.5-32B"))
    assert main(["doctor", "--model", str(tmp_path), "--vram", str(8 << 30), "--num-blocks", "128"]) == 0
    output = capsys.readouterr().out
    assert int(re.search(r"(\d+) of 64 layers resident", output)[1]) >= 14
    assert re.search(r"PCIe 4.0 x16 .* 2\.\d\d tokens/s", output)
    assert main(["doctor", "--model", str(tmp_path), "--vram", "2e9"]) == 1
    assert "needs at least" in capsys.readouterr().err


@tiny.real_size
@tiny.needs_triton
def test_a_32b_model_loads_and_steps_within_8_gib(tmp_path):
    dry_run.write_checkpoint(tmp_path, models.config_of("Qwen2.5-32B"))
    plan, peak, *_ = dry_run.on_meta(tmp_path, 8 << 30, 2048)
    assert plan.layers - len(plan.streamed) >= 14
    assert 0.8 * plan.budget < peak <= plan.device_bytes <= plan.budget == 8 << 30


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_host_memory_than_the_checkpoint():
    assert 0.9 < float(subprocess.check_output([sys.executable, "-m", "bench.dry_run", "Llama-3-8B", "4"])) <= 1.15


def test_closing_frees_the_weights_without_a_collection(deep):
    gc.disable()
    try:
        with KVBoost(
            deep, tiny.TOKENIZER, dtype="bfloat16", streaming_config=StreamingConfig(keep_first_k=1)
        ) as engine:
            engine.generate(PROMPT, 2)
            inside = Inside(engine)
            held = inside.streamer.slots[0], inside.streamer._layers[0].host, inside.module.lm_head.weight
            held = list(map(weakref.ref, held))
        assert [reference() for reference in held] == [None] * 3
    finally:
        gc.enable()


def test_the_pool_gives_way_before_a_layer_does_and_takes_only_half_of_plenty():
    model = skeleton.skeleton(models.config_of("Llama-3-8B"), torch.float16)

    def plan(free, **config):
        return memory.make_plan(model, EngineOptions(streaming_config=StreamingConfig(**config)), 2, free)

    roomy = memory.make_plan(model, EngineOptions(num_blocks=64, cuda_graphs=False), 2, 1 << 40)
    needed = roomy.device_bytes - model.get_input_embeddings().weight.nbytes
    assert (plan(needed).streamed, plan(needed).pages) == ((), 64)
    assert plan(needed - 1).streamed
    assert plan(24 << 30, keep_first_k=2).device_bytes < 15 << 30
    with pytest.raises(ValueError, match=r"the free memory.*keep_first_k"):
        plan(8 << 30, keep_first_k=30)


def test_a_step_is_no_larger_than_was_planned(deep, make_engine, monkeypatch):
    monkeypatch.setattr("kvboost_triton.loading.footprint.PLANNED_STEP_TOKENS", 50)
    engine = make_engine(deep, streaming_config=ALL, prefill_chunk_size=0)
    with tiny.watching_steps(engine) as steps:
        engine.warm(PROMPT)
    assert [len(step[0]) for step in steps] == [50, 20]
