"""Contexts larger than the pool, and a device that runs out of memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.inside import Inside
from kvboost_triton import device as devices
from kvboost_triton.kv import overflow
from tests.support import families, tiny

LONG = tiny.tokens(4 * 128 + 9, 1)
pytestmark = pytest.mark.usefixtures("small_buffers")


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(overflow, "SEGMENT", 50)


@pytest.mark.parametrize("kind", families.matrix(["llama", "mistral", "gemma2", "phi3", "longrope"]))
def test_four_times_the_pool(kind, make_engine):
    model = tiny.model(kind)
    engine = make_engine(model, num_blocks=8, prefill_chunk_size=100)
    Inside(engine).poison()
    tiny.assert_as_hf(engine.generate(LONG, 12), model, LONG, 12)
    assert engine.paged_stats()["overflow_tokens"] == len(LONG) + 11 - 96


@tiny.needs_kernels
@pytest.mark.parametrize("kind", families.matrix(["llama", "gemma2"], kept={"llama"}))
def test_on_the_kernels(kind, make_engine):
    model = tiny.model(kind)
    engine = make_engine(model, num_blocks=2, chunk_size=16, backend="triton")
    for cached in 0, 129:
        result = engine.generate(LONG[:130], 3)
        tiny.assert_as_hf(result, model, LONG[:130], 3)
        assert result.cached_tokens == cached


@pytest.mark.parametrize("pages", [1, 2, 8])
def test_in_a_batch_with_requests_that_outgrow_the_pool_as_they_decode(pages, make_engine, llama):
    engine = make_engine(num_blocks=pages, prefill_chunk_size=64)
    prompts = [LONG, tiny.tokens(10, 2), tiny.tokens(120, 3), LONG[:300] + tiny.tokens(9, 4)]
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 20), strict=True):
        tiny.assert_as_hf(result, llama, prompt, 20)


def test_short_requests_share_steps_with_a_long_one(make_engine):
    engine = make_engine(num_blocks=16)
    with tiny.watching_steps(engine) as steps:
        engine.generate_batch([LONG, [1, 2, 3]], 5)
    assert any(len(step) == 2 and [len(LONG)] in step for step in steps)


def test_a_long_chat_is_not_read_again(make_engine, llama):
    engine = make_engine(num_blocks=8)
    history = LONG
    for turn in range(3):
        result = engine.generate(history, 5)
        tiny.assert_as_hf(result, llama, history, 5)
        assert result.cached_tokens == (len(history) - 8 if turn else 0)
        history = history + result.output_token_ids + tiny.tokens(7, turn + 5)


def test_the_overflow_is_outside_the_caches_budget(make_engine, llama):
    engine = make_engine(num_blocks=8, max_cache_bytes=0, max_chunks=0, kv_cache_bits=4)
    tiny.assert_as_hf(engine.generate(LONG, 4), llama, LONG, 4)


class Largest(TorchDispatchMode):
    """The most bytes in any tensor that an operation makes."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        result = operation(*args, **(kwargs or {}))
        made = [leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.size = max([self.size, *(storage.nbytes() for storage in made if storage.data_ptr() not in given)])
        return result


def test_device_memory_does_not_grow_with_the_context(make_engine):
    engine = make_engine(num_blocks=8, prefill_chunk_size=16, cuda_graphs=False)
    sizes = []
    runner = Inside(engine).runner
    forward = runner.forward

    def measured(*args):
        with Largest() as largest:
            output = forward(*args)
        sizes.append(largest.size)
        return output

    runner.forward = measured
    engine.generate(LONG, 1)
    assert 0 < max(sizes[16:]) <= max(sizes[:16])


def fail_when(engine, too_much):
    """Run out of memory after the first layer has written its KV."""

    def check(module, args):
        if too_much(args[0].shape[1]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    return tiny.eager_layers(engine)[1].register_forward_pre_hook(check)


def test_a_step_that_does_not_fit_is_halved(engine, llama):
    fail_when(engine, lambda rows: rows > 60)
    tiny.assert_as_hf(engine.generate(LONG[:100], 3), llama, LONG[:100], 3)
    stats = engine.paged_stats()
    assert (stats["out_of_memory_retries"], stats["num_blocks"]) == (1, 256)


def test_idle_pages_are_given_back_when_halving_is_not_enough(engine, llama):
    engine.warm(LONG)
    pool = Inside(engine).pool
    fail_when(engine, lambda rows: pool.size > 150)
    prompts = [tiny.tokens(50, 7), tiny.tokens(9, 8), LONG]
    with pytest.warns(UserWarning, match="has shrunk") as warned:
        results = engine.generate_batch(prompts, 5)
    for prompt, result in zip(prompts, results, strict=True):
        tiny.assert_as_hf(result, llama, prompt, 5)
    assert (len(warned), engine.paged_stats()["num_blocks"], results[2].cached_tokens) == (1, 144, len(LONG) - 1)


@pytest.mark.filterwarnings("ignore:.*has shrunk")
@pytest.mark.parametrize("moved", [False, True])
def test_when_nothing_helps_the_error_reaches_the_user_and_the_engine_lives_on(moved, make_engine, llama):
    engine = make_engine(recompute_strategy="cacheblend")
    engine.warm(LONG[:100])
    with fail_when(engine, lambda rows: True), pytest.raises(torch.OutOfMemoryError):
        engine.generate([9] * moved + LONG[:120], 3)
    tiny.assert_as_hf(engine.generate(LONG[:130], 3), llama, LONG[:130], 3)


def test_running_out_after_the_forward_pass(engine, llama, monkeypatch):
    original = devices.Download
    failures = [torch.OutOfMemoryError()]

    def once(*args):
        if failures:
            raise failures.pop()
        return original(*args)

    monkeypatch.setattr(devices, "Download", once)
    result = engine.generate(LONG[:20], 3, logprobs=1)
    tiny.assert_as_hf(result, llama, LONG[:20], 3)
    assert len(result.logprobs) == 3


@pytest.mark.usefixtures("sure_hits")
@pytest.mark.parametrize("pages", [2, 8])
def test_the_cache_is_reset_under_a_long_request(pages, make_engine, llama, tmp_path):
    engine = make_engine(num_blocks=pages, disk_cache_dir=tmp_path)
    engine.warm(LONG)
    with tiny.watching_steps(engine, lambda number: number == 2 and inside.cache.reset()):
        inside = Inside(engine)
        engine.generate(LONG, 50)
    tiny.assert_as_hf(engine.generate(LONG, 3), llama, LONG, 3)


def test_a_short_request_passes_a_long_one_that_has_to_wait(make_engine):
    engine = make_engine(num_blocks=16)
    with tiny.watching_steps(engine) as steps:
        engine.generate_batch([LONG, LONG[::-1], [1, 2, 3]], 5)
    assert [0, 1, 2] in steps[0]


@pytest.mark.parametrize(("host_bytes", "computed"), [(0, 1157), (200_000, 1029)])
def test_a_request_that_outgrows_the_pool_takes_its_text_back(host_bytes, computed, make_engine):
    engine = make_engine(device="cpu", num_blocks=64, chunk_size=128, max_cache_bytes=host_bytes)
    engine.generate(tiny.tokens(1020), 10)
    assert (engine.paged_stats()["preemptions"], engine.cache_stats()["computed_tokens"]) == (1, computed)
