"""Steps as CUDA graphs: the padded path through static buffers."""

from unittest import mock

import numpy as np
import pytest
import torch

from bench.inside import Inside
from kvboost_triton import KVBoost, SpeculativeConfig
from kvboost_triton import device as devices
from kvboost_triton.loading.prepare import prepare
from kvboost_triton.loading.pretrained import Loaded
from kvboost_triton.model import graphs
from kvboost_triton.model.step import ScheduledSequence
from kvboost_triton.options import EngineOptions
from tests.simulator import counts
from tests.support import tiny
from tests.support.main_job import assert_main_job

pytestmark = pytest.mark.gpu


def step_of(*sequences, long_rope=False):
    """Each as (tokens cached, tokens new, logits wanted), in pages of its own."""
    parts = []
    for number, (cached, new, wanted) in enumerate(sequences):
        positions = np.arange(cached, cached + new, dtype=np.int32)
        pages = [8 * page + number for page in range((cached + new - 1) // 16 + 1)]
        parts.append(ScheduledSequence(positions * 7 % 250, positions, pages, wanted, long_rope and number == 0))
    return parts


def prepared(kind, hidden_act=None, **options):
    loaded = Loaded(tiny.model(kind, num_key_value_heads=1, **{"hidden_act": hidden_act} if hidden_act else {}))
    # With chunks this large there are no window pages, which only a cache would hand out.
    runner = prepare(loaded, EngineOptions(backend="triton", num_blocks=64, chunk_size=1024, **options)).runner
    runner.pool.groups[0].pages.copy_(
        torch.randn(runner.pool.groups[0].pages.shape, generator=torch.Generator().manual_seed(0))
    )
    return runner


PAIRS = [
    (
        step_of((3, 1, 1), (70, 1, 1), (16, 1, 1)),
        step_of((100, 1, 1), (0, 1, 0), (5, 1, 1), (31, 1, 1), long_rope=True),
    ),
    (step_of((40, 11, 1)), step_of((0, 16, 0))),
    (step_of((9, 1, 1), (20, 3, 3), (3, 14, 1)), step_of((90, 2, 1), (5, 1, 1), (15, 2, 2), (0, 20, 0), (4, 1, 1))),
]


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "longrope"])
def test_a_replay_gives_the_eager_steps_logits_and_pages(kind, monkeypatch):
    if kind == "llama":
        monkeypatch.setattr("kvboost_triton.kernels.attention.MIN_SPLIT_KEYS", 1024)
    runner = prepared(kind)
    eager = prepared(kind, cuda_graphs=False)
    assert eager.graphs is None
    for replayed, steps in enumerate(zip(*PAIRS, strict=True)):
        for parts in steps:
            torch.testing.assert_close(runner.forward(parts), eager.forward(parts), atol=5e-5, rtol=1e-5)
            torch.testing.assert_close(runner.pool.groups[0].pages, eager.pool.groups[0].pages, atol=5e-5, rtol=1e-5)
            assert runner.graphs.replayed == replayed


@pytest.mark.simulator
@pytest.mark.parametrize("pair", PAIRS)
def test_two_steps_of_a_bucket_make_the_same_launches(pair):
    runner = prepared("gemma2")
    outlines = []
    for parts in pair:
        runner.graphs.load(parts, bucket := runner.graphs.bucket_of(parts))
        with torch.inference_mode(), counts.counting() as counted:
            runner.compute(*runner.graphs.views(bucket))
        outlines.append([launch[:3] for launch in counted.launches])
    assert outlines[0] == outlines[1]
    assert sum(kernel == "_attention" for kernel, *_ in outlines[0]) == (4 if bucket.ragged else 2)


def test_a_warm_first_token_decoding_and_drafts_are_all_replayed(make_engine, llama):
    engine = make_engine(backend="triton", speculative_config=SpeculativeConfig())
    known = [5, 6, 7, 8] * 9
    engine.generate([*known, 1, 2], 5)
    for seed in range(2):
        before = engine.paged_stats()["graph_steps"]
        prompt = known + tiny.tokens(3, seed)
        tiny.assert_as_hf(result := engine.generate(prompt, 3), llama, prompt, 3)
        assert result.cached_tokens >= len(known)
    assert engine.paged_stats()["graph_steps"] == before + 3


@pytest.mark.parametrize(
    ("batch", "drafts", "count"), [(32, None, 15), (256, None, 27), (256, SpeculativeConfig(), 27)]
)
def test_few_buckets_cover_every_step_of_up_to_512_rows(batch, drafts, count):
    limits = graphs.Limits.of(EngineOptions(max_batch_size=batch, speculative_config=drafts))
    buckets = limits.buckets()
    assert len(buckets) == count
    assert buckets[-1] == graphs.Bucket(512, 512 if drafts else batch, ragged=True)


@pytest.mark.simulator
def test_decodes_and_drafts_keep_the_small_tile_beside_a_prompt():
    runner = prepared("llama")
    parts = step_of((9, 1, 1), (20, 6, 6), (3, 14, 1))
    runner.graphs.load(parts, bucket := runner.graphs.bucket_of(parts))
    with torch.inference_mode(), counts.counting() as counted:
        runner.compute(*(views := runner.graphs.views(bucket)))
    launches = [launch.arguments for launch in counted.launches if launch.kernel == "_attention"]
    assert [(named["segment"], named["DECODE"]) for named in launches[:2]] == [(0, True), (1, False)]
    assert views[1].bounds.tolist() == [0, 2, 3]


def test_a_server_captures_before_any_request(make_engine, monkeypatch):
    monkeypatch.setattr(graphs, "RAGGED_ROWS", (16, 32))
    engine = make_engine(model := tiny.model("llama", num_hidden_layers=1), backend="triton", max_batch_size=2)
    (inside := Inside(engine)).call(inside.scheduler.capture_graphs)
    monkeypatch.setattr(devices.Recorder, "capture", refuse)
    prompts = [tiny.tokens(20), tiny.tokens(3)]
    with tiny.watching_steps(engine) as steps:
        for result, prompt, count in zip(engine.generate_batch(prompts, [3, 2]), prompts, [3, 2], strict=True):
            tiny.assert_as_hf(result, model, prompt, count)
    assert engine.paged_stats()["graph_steps"] == len(steps) == 3


def test_a_new_pool_gets_new_graphs():
    runner = prepared("llama")
    parts = step_of((0, 5, 1))
    expected = runner.forward(parts)
    runner.resize(8)
    torch.testing.assert_close(runner.forward(parts), expected)
    assert not runner.graphs.replayed


def refuse(recorder, work):
    raise RuntimeError("operation not permitted when stream is capturing")


failing_captures = pytest.mark.parametrize(
    ("capture", "cause"), [(refuse, "not permitted"), (lambda *_: lambda: None, "replay differs")]
)


@failing_captures
def test_a_model_that_cannot_be_captured_says_so_at_load(capture, cause, make_engine, llama, monkeypatch):
    monkeypatch.setattr(devices.Recorder, "capture", capture)
    engine = make_engine()
    status = Inside(engine).statuses["CUDA graphs"]
    assert (status.state, cause in status.cause, status.expected) == ("off", True, False)
    tiny.assert_as_hf(engine.generate([1, 2, 3], 3), llama, [1, 2, 3], 3)
    assert engine.paged_stats()["graph_steps"] == 0


@failing_captures
def test_a_capture_that_fails_later_is_tried_ever_more_rarely(capture, cause, engine, llama, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=f"without CUDA graphs.*{cause}") as caught:
        patch.setattr(devices.Recorder, "capture", tries := mock.Mock(side_effect=lambda work: capture(None, work)))
        tiny.assert_as_hf(engine.generate([1], 15), llama, [1], 15)  # it tries at steps 1, 6 and 15
    assert (len(caught), tries.call_count, engine.paged_stats()["graph_steps"]) == (1, 3, 0)
    tiny.assert_as_hf(engine.generate([1], 20), llama, [1], 20)
    assert engine.paged_stats()["graph_steps"] == 20 - 16 - 1


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory"), RuntimeError("STATUS_ALLOC_FAILED")]
)
def test_a_shortage_of_memory_at_load_leaves_graphs_on(error, make_engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(devices.Recorder, "capture", mock.Mock(side_effect=error))
        engine = make_engine()
    engine.generate([1], 3)
    assert engine.paged_stats()["graph_steps"] == 2


def test_a_size_that_cannot_be_captured_leaves_the_others_alone(engine, llama, monkeypatch):
    engine.generate([1], 2)
    monkeypatch.setattr(devices.Recorder, "capture", refuse)
    with pytest.warns(UserWarning, match="a capture failed"):
        tiny.assert_as_hf(engine.generate(tiny.tokens(20), 4), llama, tiny.tokens(20), 4)
    assert engine.paged_stats()["graph_steps"] == 1 + 3


@pytest.mark.simulator
def test_engines_share_the_stream_that_captures(llama):
    KVBoost(llama, tiny.TOKENIZER, num_blocks=8).close()
    before = torch.cuda.memory_allocated()
    KVBoost(llama, tiny.TOKENIZER, num_blocks=8).close()
    assert torch.cuda.memory_allocated() - before < 1 << 20


@pytest.mark.simulator
def test_graphs_come_back_after_a_shortage_of_memory(engine, llama):
    prompt = tiny.tokens(10)
    engine.generate(tiny.tokens(520), 1)  # which is too long for a graph, and leaves the allocator some blocks
    torch.cuda.empty_cache()
    hog = torch.empty(torch.cuda.mem_get_info()[0], dtype=torch.uint8, device=tiny.DEVICE)
    with pytest.warns(UserWarning, match="a capture failed.*out of memory"):
        tiny.assert_as_hf(engine.generate(prompt, 8), llama, prompt, 8)
    assert engine.paged_stats()["graph_steps"] == 0
    del hog
    tiny.assert_as_hf(engine.generate(prompt, 20), llama, prompt, 20)
    assert engine.paged_stats()["graph_steps"] > 8


def test_what_is_never_captured():
    assert prepared("llama").graphs.bucket_of(step_of((0, 513, 1))) is None
    assert prepared("mixtral", hidden_act="tanh").graphs is None


def test_a_weight_that_is_given_new_memory_is_not_replayed_from_the_old(make_engine):
    model = tiny.model("llama", num_hidden_layers=1)
    engine = make_engine(model, backend="triton")
    engine.generate([1], 2)
    model.lm_head.weight.data = -model.lm_head.weight.data
    engine.reset_cache()
    tiny.assert_as_hf(engine.generate([1], 2), model, [1], 2)
    assert engine.paged_stats()["graph_steps"] == 1


def test_the_main_job(tmp_path):
    model = tiny.model("qwen2", num_hidden_layers=1, layer_types=["full_attention"], num_key_value_heads=1)
    model.lm_head.weight.data[94:] = 0  # so that it answers in ASCII, which is read back as the same tokens
    assert_main_job(
        tiny.saved(model, tmp_path),
        model,
        "The library opens at nine, and on Sundays it is shut all day long, as it always has been.",
    )
