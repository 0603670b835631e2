"""Batching, memory pressure, cancellation, failures and threads."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.inside import Inside
from kvboost_triton import KVBoost
from kvboost_triton.runtime.batching import MIXED_STEP_TOKENS
from kvboost_triton.runtime.request import Request
from tests.support import tiny


def test_a_long_prompt_is_read_in_steps_beside_a_running_decode(make_engine, llama):
    engine = make_engine(prefill_chunk_size=40)
    with tiny.watching_steps(engine) as steps:
        short, long = engine.generate_batch([tiny.tokens(10), tiny.tokens(100, seed=1)], [6, 2])
    assert [[len(rows) for rows in step] for step in steps] == [[10, 30], [1, 40], [1, 30], [1, 1], [1], [1]]
    tiny.assert_as_hf(short, llama, tiny.tokens(10), 6)
    tiny.assert_as_hf(long, llama, tiny.tokens(100, seed=1), 2)


def test_a_request_joins_as_soon_as_another_leaves(make_engine, monkeypatch):
    tiny.overlap_steps(monkeypatch, False)
    engine = make_engine(max_batch_size=2)
    with tiny.watching_steps(engine) as steps:
        engine.generate_batch([tiny.tokens(5, seed) for seed in range(3)], [5, 2, 2])
    assert [[len(rows) for rows in step] for step in steps] == [[5, 5], [1, 1], [1, 5], [1, 1], [1]]


def test_eviction_and_preemption_while_requests_run(make_engine, llama):
    engine = make_engine(num_blocks=12)
    engine.warm(tiny.tokens(150, seed=9))
    prompts = [tiny.tokens(20, seed) for seed in range(4)]
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 70), strict=True):
        tiny.assert_as_hf(result, llama, prompt, 70)
    assert engine.cache_stats()["evictions"] > 0
    assert engine.paged_stats()["preemptions"] > 0


def test_a_prompt_can_fill_the_whole_pool_twice(make_engine, llama):
    engine = make_engine(num_blocks=4)
    for cached in 0, 59:
        result = engine.generate(tiny.tokens(60), 5)
        tiny.assert_as_hf(result, llama, tiny.tokens(60), 5)
        assert (result.cached_tokens, engine.paged_stats()["overflow_tokens"]) == (cached, 0)


def test_streaming_gives_the_results_text(engine):
    async def gather(generation):
        return [piece async for piece in generation]

    generation = engine.submit("stream", 30)
    pieces = asyncio.run(gather(generation))
    assert len(pieces) > 1
    assert pieces == list(generation) == list(engine.submit("stream", 30))
    assert "".join(pieces) == generation.result().output_text


def test_cancelling_keeps_what_was_generated(make_engine, llama):
    engine = make_engine(max_batch_size=1)
    with tiny.paused(engine, at_step=3) as reached:
        running = engine.submit(tiny.tokens(20), 500)
        queued = engine.submit(tiny.tokens(20, seed=1), 500)
        reached()
        with pytest.raises(TimeoutError):
            running.result(timeout=0)
        queued.cancel()
        running.cancel()
        running.cancel()
    tiny.assert_as_hf(running.result(), llama, tiny.tokens(20), 4)
    assert (running.result().finish_reason, queued.result().finish_reason) == ("cancelled", "cancelled")
    assert queued.result().output_token_ids == []


def test_cancelling_the_task_cancels_the_request(engine):
    async def read(generation):
        async for _ in generation:
            pass

    async def impatient(generation):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(read(generation), 0.01)

    with tiny.paused(engine, at_step=2):
        generation = engine.submit(tiny.tokens(20), 500)
        asyncio.run(impatient(generation))
    assert generation.result().finish_reason == "cancelled"


def test_on_token_gets_every_token_and_may_use_the_engine(engine):
    seen = []

    def on_token(token):
        seen.append((token, threading.current_thread()))
        engine.cache_stats()

    result = engine.generate(tiny.tokens(9), 7, on_token=on_token)
    assert seen == [(token, threading.current_thread()) for token in result.output_token_ids]
    engine.submit(tiny.tokens(9), 7, on_token=on_token).result()
    assert [token for token, _ in seen[7:]] == result.output_token_ids


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["generate", "generate_batch"])
def test_an_exception_in_on_token(error, method, engine, llama):
    def on_token(token):
        raise error

    prompt = tiny.tokens(40)
    with tiny.paused(engine, at_step=2), pytest.raises(error):
        getattr(engine, method)(prompt if method == "generate" else [prompt, prompt[:9]], 1000, on_token=on_token)
    tiny.assert_idle(engine)
    assert engine.cache_stats()["computed_tokens"] < 60
    tiny.assert_as_hf(engine.generate(prompt, 5), llama, prompt, 5)


def test_ctrl_c(engine, llama):
    caught = threading.Event()
    main = threading.main_thread()
    if threading.current_thread() is not main:
        pytest.skip("signals reach only the main thread")

    def interrupt(number):
        # Python misses a signal that comes just as a thread is about to block, so it may take a second one.
        for _ in range(12 * (number == 3)):
            signal.pthread_kill(main.ident, signal.SIGINT)
            if caught.wait(5):
                break

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    with tiny.watching_steps(engine, interrupt) as steps:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(tiny.tokens(40), 1000)
        caught.set()
        tiny.assert_idle(engine)
    signal.signal(signal.SIGINT, handler)
    assert len(steps) == 4
    tiny.assert_as_hf(engine.generate(tiny.tokens(40), 9), llama, tiny.tokens(40), 9)


def test_a_step_that_fails_midway_publishes_nothing(engine, llama):
    def explode(module, args):
        raise torch.OutOfMemoryError("no room")

    hook = tiny.eager_layers(engine)[1].register_forward_pre_hook(explode)
    with pytest.raises(torch.OutOfMemoryError):
        engine.generate(tiny.tokens(70), 3)
    hook.remove()
    assert engine.paged_stats()["used_blocks"] == 0
    tiny.assert_as_hf(engine.generate(tiny.tokens(70), 3), llama, tiny.tokens(70), 3)


def test_nan_fails_its_own_request_and_is_not_cached(make_engine):
    model = tiny.model("mistral")  # with a window, the prompt's last token never sees the NaN
    model.model.embed_tokens.weight.data[259] = torch.nan
    engine = make_engine(model)
    with tiny.paused(engine, at_step=0):
        engine.submit([1], 1)
        bad = engine.submit([259, *tiny.tokens(70)], 3)
        good = engine.submit(tiny.tokens(20), 3)
    with pytest.raises(FloatingPointError, match="NaN"):
        bad.result()
    tiny.assert_as_hf(good.result(), model, tiny.tokens(20), 3)
    assert all(259 not in chunk.tokens for chunk in Inside(engine).store.index.chunks.values())


def test_resetting_the_cache_under_a_running_request(engine, llama):
    with tiny.watching_steps(engine, lambda number: number == 5 and inside.scheduler.reset()):
        inside = Inside(engine)
        result = engine.generate(tiny.tokens(70), 40)
    tiny.assert_as_hf(result, llama, tiny.tokens(70), 40)
    assert engine.generate(tiny.tokens(70) + result.output_token_ids, 1).cached_tokens == 109


def test_many_threads(make_engine, llama):
    engine = make_engine(num_blocks=24)
    prompts = [tiny.tokens(40, seed % 3) + tiny.tokens(seed, seed + 5) for seed in range(16)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda prompt: (engine.cache_stats(), engine.generate(prompt, 8))[1], prompts))
    for prompt, result in zip(prompts, results, strict=True):
        tiny.assert_as_hf(result, llama, prompt, 8)
    assert sum(result.cached_tokens for result in results) >= 40


def test_closing_cancels_requests_and_frees_the_pool(llama):
    with KVBoost(llama, tiny.TOKENIZER) as engine:
        pool = weakref.ref(Inside(engine).kv)
        generation = engine.submit(tiny.tokens(9), 2000)
    assert generation.result().finish_reason == "cancelled"
    assert pool() is None
    engine.close()
    for call in engine.cache_stats, lambda: engine.generate("text"):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_an_engine_lives_as_long_as_its_requests_and_no_longer(llama):
    before = set(threading.enumerate())
    generation = KVBoost(llama, tiny.TOKENIZER).submit(tiny.tokens(9), 20)
    (thread,) = set(threading.enumerate()) - before
    gc.collect()
    assert generation.result().generated_tokens == 20
    del generation
    assert not thread.is_alive()


def test_a_fault_in_the_scheduler_leaves_nobody_waiting(llama):
    with KVBoost(llama, tiny.TOKENIZER) as engine:
        Inside(engine).cache.grow = None
        for _ in range(2):
            with pytest.raises(RuntimeError, match="stopped on an error: TypeError"):
                engine.generate("text")


@pytest.mark.slow
def test_a_program_that_never_closes_its_engine_exits_cleanly():
    program = (
        "import sys; from kvboost_triton import KVBoost; from tests.support import tiny;"
        "engine = KVBoost(tiny.model('llama').double(), tiny.TOKENIZER, dtype='float32', backend=sys.argv[1]);"
        "next(iter(engine.submit('text', 2000)))"
    )
    command = [sys.executable, "-c", program, "torch" if tiny.OLD_GPU else "auto"]  # with nothing to warn of
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_failed_copy_ends_only_its_own_request(engine, llama, monkeypatch):
    engine.warm(tiny.tokens(20))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Inside(engine).runner, "copy", lambda *args: 1 / 0)
        engine.generate(tiny.tokens(20), 2)
    tiny.assert_as_hf(engine.generate(tiny.tokens(20), 2), llama, tiny.tokens(20), 2)


def test_a_preempted_prompt_does_not_count_its_own_work_as_reuse(make_engine):
    engine = make_engine(num_blocks=16, prefill_chunk_size=4)
    results = engine.generate_batch([[1, *tiny.tokens(14, 1)], [2, *tiny.tokens(200, 2)]], [60, 2])
    assert engine.paged_stats()["preemptions"] > 0
    assert [result.cached_tokens for result in results] == [0, 0]


def test_a_short_request_passes_a_long_prompt_and_then_decodes_in_short_steps(make_engine, monkeypatch):
    tiny.overlap_steps(monkeypatch, False)
    engine = make_engine(prefill_chunk_size=600)
    with tiny.watching_steps(engine) as steps:
        engine.generate_batch([tiny.tokens(2000), tiny.tokens(20, 1)], [1, 3])
    beside = MIXED_STEP_TOKENS[engine.device.type] - 1
    assert [sorted(map(len, step)) for step in steps[:3]] == [[20, 450], [1, beside], [1, beside]]


def test_planning_runs_no_forward_pass(make_engine):
    engine = make_engine(recompute_strategy="cacheblend")
    engine.warm(tiny.tokens(100, 1))
    inside = Inside(engine)
    request = Inside(engine).request([9, *tiny.tokens(100, 1), *tiny.tokens(20, 2)])
    with inside.module.register_forward_pre_hook(lambda *args: 1 / 0):
        plan = inside.call(lambda: inside.scheduler.batcher.next_step({}, {}, {request: None}, 1000))
    assert (plan.admitted, plan.probe[0], plan.sequences, plan.failure) == ([request], request, {}, None)
    inside.call(lambda: inside.cache.release(request.sequence))


@pytest.mark.parametrize("ratio", [None, 0.2])
def test_a_failed_probe_ends_only_its_own_request(ratio, make_engine, llama, monkeypatch):
    engine = make_engine(approximate_reuse=True, recompute_ratio=ratio)
    engine.warm(tiny.tokens(100, 1))
    monkeypatch.setattr(Inside(engine).pool, "attention_mass", lambda *args: 1 / 0)
    with tiny.paused(engine, at_step=0):
        plain = engine.submit([1, 2, 3], 4)
        moved = engine.submit([9, *tiny.tokens(100, 1), *tiny.tokens(20, 2)], 4)
    with pytest.raises(ZeroDivisionError):
        moved.result()
    tiny.assert_as_hf(plain.result(), llama, [1, 2, 3], 4)


def test_cancelling_does_not_search_the_queue(make_engine, monkeypatch):
    engine = make_engine(max_batch_size=1)
    compared = []
    with tiny.paused(engine, at_step=0):
        generations = [engine.submit([1, 2], 2) for _ in range(300)]
        monkeypatch.setattr(Request, "__eq__", lambda one, other: compared.append(1) or one is other)
        for generation in reversed(generations):
            generation.cancel()
    assert {generation.result().finish_reason for generation in generations} == {"cancelled"}
    assert len(compared) < 300
