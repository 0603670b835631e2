"""No request stops the engine, and no tenant's requests hold up another's."""

import sys

import pytest
import torch

from bench.inside import Inside
from kvboost_triton.text import token_cache
from tests.support import tiny

PROMPT = tiny.tokens(10)


def order_of_ends(generations):
    ended = []
    for name, generation in generations.items():
        generation._outcome.add_done_callback(lambda _, name=name: ended.append(name))
    return ended


@pytest.mark.parametrize(
    ("options", "length"),
    [pytest.param({"max_batch_size": 4}, 4, marks=pytest.mark.gpu_path), ({"num_blocks": 12}, 33)],
    ids=["batch", "pool"],
)
def test_a_tenant_gets_its_share_of_a_full_engine(options, length, make_engine, llama):
    engine = make_engine(**options)
    prompts = [tiny.tokens(length, seed) for seed in range(7)]
    inside = Inside(engine)
    with tiny.paused(engine, 2) as reached:
        greedy = inside.submit_together([(one, {"max_new_tokens": 14, "tenant": "a"}) for one in prompts[1:]])
        assert reached()
        modest = engine.submit(prompts[0], 2, tenant="b")
        ended = order_of_ends(dict(enumerate([modest, *greedy])))
    for prompt, generation, count in zip(prompts, [modest, *greedy], [2, *[14] * 6], strict=True):
        tiny.assert_as_hf(generation.result(), llama, prompt, count)
    assert ended[0] == 0
    assert 1 <= engine.paged_stats()["preemptions"] <= 2
    tiny.assert_idle(engine)


@pytest.mark.usefixtures("sure_hits")
def test_a_tenant_whose_prompt_is_on_disk_gets_its_share_too(make_engine, tmp_path):
    cached = tiny.tokens(100, 9)
    (first := make_engine(disk_cache_dir=tmp_path)).warm(cached)
    first.flush()
    engine = make_engine(disk_cache_dir=tmp_path, max_batch_size=3)
    greedy = [engine.submit(PROMPT, 2000, "baseline", tenant="a") for _ in range(3)]
    next(iter(greedy[-1]))
    assert engine.generate(cached, 1, tenant="b").cached_tokens == 99
    for generation in greedy:
        with pytest.raises(TimeoutError):  # it is still running
            generation.result(timeout=0)
    assert engine.paged_stats()["preemptions"] <= 2
    for generation in greedy:
        generation.cancel()


def test_a_request_that_finds_no_room_is_passed_only_while_it_has_to_wait_anyway(make_engine):
    engine = make_engine(num_blocks=12)
    with tiny.paused(engine, 1) as reached:
        first = engine.submit(tiny.tokens(60, 1), 12, tenant="a")
        assert reached()
        requests = {"large": engine.submit(tiny.tokens(185, 2), 1, tenant="c"), "first": first}
        requests |= {number: engine.submit(PROMPT, 5 + 2 * number, "baseline", tenant="b") for number in range(12)}
        ended = order_of_ends(requests)
    for generation in requests.values():
        generation.result()
    engine.flush()
    assert ended.index(0) < ended.index("first") < ended.index("large") < ended.index(11)


def test_long_prompts_leave_rows_for_another_tenant(make_engine):
    engine = make_engine(prefill_chunk_size=64)
    inside = Inside(engine)
    with tiny.paused(engine, 1) as reached:
        long = inside.submit_together([(tiny.tokens(300, seed), {"tenant": "a"}) for seed in range(3)])
        assert reached()

        seen = []
        short = engine.submit(PROMPT, 1, tenant="b")
        short._outcome.add_done_callback(lambda _: seen.append(inside.scheduler.stats["computed_tokens"]))
    short.result()
    assert seen[0] <= 4 * 64
    for generation in long:
        generation.cancel()


def test_tenants_take_turns_and_one_alone_keeps_its_order(make_engine):
    engine = make_engine(max_batch_size=2)
    with tiny.paused(engine, 0) as reached:
        first = engine.submit(PROMPT, 1)
        assert reached()
        names = ["a1", "a2", "a3", "a4", "b1", "b2"]
        queued = {name: engine.submit(tiny.tokens(3, at), 3, tenant=name[0]) for at, name in enumerate(names)}
        ended = order_of_ends(queued)
    for generation in first, *queued.values():
        generation.result()
    engine.flush()
    assert ended == ["a1", "b1", "a2", "b2", "a3", "a4"]


def test_a_job_that_fails_is_only_its_callers_error(engine, llama, monkeypatch, caplog):
    def run_out(*_):
        raise torch.OutOfMemoryError

    inside = Inside(engine)
    running = engine.submit(PROMPT, 20)
    with pytest.raises(torch.OutOfMemoryError):
        inside.call(run_out)
    tiny.assert_as_hf(running.result(), llama, PROMPT, 20)
    with monkeypatch.context() as patch:
        patch.setattr(inside.scheduler, "cancel", run_out)
        running.cancel()
        engine.flush()
    assert "a job of the engine has failed" in caplog.text
    tiny.assert_as_hf(engine.generate(PROMPT, 2), llama, PROMPT, 2)


@pytest.mark.parametrize("call", ["cache_stats", "flush", "close", "generate", "result", "exit"])
def test_a_processor_that_calls_the_engine_or_exits_fails_alone(call, engine, llama):
    others = []
    calls = {"generate": lambda: engine.generate([1]), "result": lambda: others[0].result(), "exit": sys.exit}

    def processor(ids, scores):
        (calls.get(call) or getattr(engine, call))()

    with tiny.paused(engine, 0):
        others.append(engine.submit(PROMPT, 8))
        failing = engine.submit([1], 2, logits_processor=processor)
    with pytest.raises(RuntimeError, match="logits_processor"):
        failing.result(60)
    tiny.assert_as_hf(others[0].result(), llama, PROMPT, 8)
    assert engine.alive


@pytest.mark.parametrize(
    "prompt",
    ["1" * 3_000_000, "a word " * 400_000, [{"role": "user", "content": "<s>" * 1_000_000}]],
    ids=["digits", "words", "special tokens"],
)
@pytest.mark.parametrize("limit", [2048, 200_000])
def test_a_text_far_over_the_limit_is_refused_from_its_start(prompt, limit, make_engine, monkeypatch):
    engine = make_engine()
    sizes = []
    run = token_cache.TokenCache._run

    def counting(self, text, special):
        sizes.append(len(text if isinstance(text, str) else "".join(text)))
        return run(self, text, special)

    monkeypatch.setattr(token_cache.TokenCache, "_run", counting)
    monkeypatch.setattr("kvboost_triton.text.prompts.MAX_COUNTED_TOKENS", limit)
    with pytest.raises(ValueError, match=f"more than {limit}"):
        engine.inputs.tokenize_prompt(prompt, {})
    assert max(sizes) <= token_cache.MAX_WINDOW_CHARS + 2 * token_cache.SEGMENT_CHARS
    assert sum(sizes) < 30 * limit
