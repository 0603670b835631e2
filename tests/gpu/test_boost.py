"""`boost` and an engine beside the caller's own use of the GPU."""

import pytest
import torch
import transformers

from kvboost_triton import KVBoost, boost
from kvboost_triton import device as devices
from tests.simulator import counts
from tests.support import tiny

pytestmark = pytest.mark.gpu
PROMPT = tiny.tokens(10)


class Streamer(transformers.generation.BaseStreamer):
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens += value.flatten().tolist()

    def end(self):
        pass


@pytest.mark.simulator
def test_the_loop_never_waits_behind_the_engines_queued_steps(llama):
    model = tiny.model("llama", eos_token_id=257)
    ids = torch.tensor([PROMPT], device=tiny.DEVICE)

    def waits(count):
        def stop(ids, scores, **_):
            return torch.full((1,), ids.shape[1] >= len(PROMPT) + count, device=ids.device)

        with counts.counting() as counted:
            out = model.generate(ids, max_new_tokens=30, stopping_criteria=[stop], streamer=(streamer := Streamer()))
        assert out[0].tolist() == streamer.tokens == PROMPT + tiny.hf_generate(llama, PROMPT, count)
        return counted.total("default stream sync")

    with boost(model, tiny.TOKENIZER, num_blocks=16) as engine:
        for _ in range(2):  # which capture the graphs
            model.generate(ids, max_new_tokens=3)
        assert waits(2) == waits(12)
        assert engine.paged_stats()["graph_steps"] > 14


@pytest.mark.simulator
def test_a_side_stream_comes_after_the_callers_work_and_before_its_next():
    given = torch.full((4,), 2.0, device=tiny.DEVICE)
    with devices.on_side_stream(tiny.DEVICE) as results:
        results.append(given * 3)
    later = results.pop() + 1  # and the side stream's tensor is freed while this is still queued
    torch.cuda.empty_cache()
    assert later.tolist() == [7] * 4


def test_a_pipeline_moves_a_boosted_model_and_the_engine_follows(llama):
    model = tiny.model("llama").cpu()
    options = {"max_new_tokens": 4, "do_sample": False}
    with boost(model, tiny.TOKENIZER, num_blocks=16) as engine:
        assert engine.device.type == "cpu"
        ours, theirs = (
            transformers.pipeline("text-generation", one, tokenizer=tiny.TOKENIZER) for one in (model, llama)
        )
        assert ours("hello", **options) == ours("hello", **options) == theirs("hello", **options)
        assert (engine.device, engine.backend, engine.cache_stats()["cached_tokens"]) == (tiny.DEVICE, "triton", 4)
    assert "generate" not in vars(model)


def test_an_engine_follows_its_model_to_the_gpu_and_back(llama):
    model = tiny.model("llama").cpu()
    with KVBoost(model, tiny.TOKENIZER, num_blocks=16) as engine:
        for device in "cpu", "cuda", "cpu":
            model.to(device)
            for cached in 0, 9:
                tiny.assert_as_hf(result := engine.generate(PROMPT, 3), llama, PROMPT, 3)
                assert (engine.device.type, result.cached_tokens) == (device, cached)
    model.cuda()
    with pytest.raises(RuntimeError, match="closed"):
        engine.generate(PROMPT, 1)
