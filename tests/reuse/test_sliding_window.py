"""What has fallen behind a sliding window is freed, and the cache still hits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.inside import Inside
from kvboost_triton.kv.window_pages import Sizes, WindowLayout
from tests.support import families, tiny
from tests.support.families import assert_as_hf

LONG = tiny.tokens(700, 1)
QUESTION = tiny.tokens(15, 3)
MOSTLY_SLIDING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}


@pytest.fixture(scope="module")
def model():
    return families.model("gemma4_unified_text", **MOSTLY_SLIDING)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """So that what is idle in the pool does not count against the host's budget."""
    monkeypatch.setattr("kvboost_triton.device.has_own_memory", lambda device: True)


def started(make_engine, model, **options):
    engine = make_engine(model, **{"num_blocks": 32, "max_cache_bytes": 0, **options})
    Inside(engine).poison()
    return engine


def most_blocks_held(engine, prompt, count):
    """A result, and the most that its request held at once, in pages for all layers."""
    store = Inside(engine).store
    held = []

    def note(number):
        pages = store.pages
        windows = store.window_pages
        held.append(store.bytes_of(pages.size - pages.available, windows.layout.window_pages - windows.available))

    with tiny.watching_steps(engine, note):
        return engine.generate(prompt, count), max(held) / store.bytes_of(1, 1)


def test_a_chat_longer_than_its_blocks_stays_in_the_pool_and_hits(model, make_engine):
    engine = started(make_engine, model)
    history = LONG
    for turn in range(3):
        assert_as_hf(result := engine.generate(history, 40), model, history)
        assert result.cached_tokens == (len(history) - 16 if turn else 0)
        history = history + result.output_token_ids + QUESTION
    stats = engine.paged_stats()
    assert (stats["num_blocks"], stats["overflow_tokens"], stats["preemptions"]) == (32, 0, 0)
    assert sum(group.pages.nbytes for group in Inside(engine).pool.groups) <= 32 * Inside(engine).pool.page_bytes


@tiny.real_size
@tiny.not_simulated("32,000 tokens take too long")
def test_32000_tokens_of_gemma_4_31b_fit_a_pool_of_4_gib(make_engine, monkeypatch):
    """With its window and its ratio of bytes, on two narrow layers."""
    real_block = 16 * 880 << 10
    heads = {"num_attention_heads": 5, "num_key_value_heads": 5, "head_dim": 16, "global_head_dim": 8}
    model = families.model("gemma4_unified_text", **heads, sliding_window=1024, max_position_embeddings=40_000)
    monkeypatch.setattr("kvboost_triton.kv.window_pages.STEP_BYTES", (512 << 20) * 16 * 704 // real_block)
    engine = make_engine(model, chunk_size=128, num_blocks=(4 << 30) // real_block, max_cache_bytes=0)
    pool = Inside(engine).pool
    prompt = tiny.tokens(32_000)
    assert (pool.page_bytes, pool.window_pages.layout.window_page_bytes / pool.window_pages.layout.page_bytes) == (
        16 * 704,
        10,
    )
    first, blocks = most_blocks_held(engine, prompt, 3)
    assert 3 < blocks * real_block / 2**30 < 4
    assert engine.generate(prompt + first.output_token_ids + QUESTION, 1).cached_tokens == 32_002
    assert engine.paged_stats()["overflow_tokens"] == 0


def test_the_next_turn_hits_when_it_drops_a_long_answer(model, make_engine):
    engine = started(make_engine, model)
    engine.generate(LONG[:300], 400)
    assert_as_hf(result := engine.generate(LONG[:297] + QUESTION, 2), model, LONG[:297] + QUESTION)
    assert result.cached_tokens == 297


@pytest.mark.parametrize(("memory", "cached"), [(0, [32, 192]), (1 << 20, [192, 192])])
def test_a_branch_behind_the_window_comes_from_the_host_or_is_computed_once(memory, cached, model, make_engine):
    engine = started(make_engine, model, max_cache_bytes=memory)
    engine.generate(LONG, 1)  # its first chunk is kept, as where it began
    for seed, expected in enumerate(cached):
        prompt = LONG[:192] + tiny.tokens(400, 5 + seed)
        assert_as_hf(result := engine.generate(prompt, 2), model, prompt)
        assert result.cached_tokens == expected


@pytest.mark.parametrize(("memory", "moved"), [(0, 0), (1 << 20, 100)])
def test_text_behind_the_window_moves_only_if_a_tier_has_it_whole(memory, moved, model, make_engine):
    engine = started(make_engine, model, max_cache_bytes=memory, recompute_strategy="none", overlap_k=0)
    engine.generate(LONG, 1)
    assert engine.generate(QUESTION + LONG[100:200] + QUESTION, 2).cached_tokens == moved


def test_requests_that_need_more_window_pages_than_there_are_take_turns(model, make_engine):
    engine = started(make_engine, model)
    prompts = [tiny.tokens(5 + seed, seed) for seed in range(8)]
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 70), strict=True):
        assert_as_hf(result, model, prompt)
    assert engine.paged_stats()["preemptions"] > 0


def test_where_every_layer_slides_a_context_takes_only_its_window(make_engine):
    model = tiny.model("mistral")
    result, blocks = most_blocks_held(started(make_engine, model, prefill_chunk_size=32), LONG, 3)
    assert_as_hf(result, model, LONG)
    assert blocks <= 8


@given(st.integers(1, 4000), st.integers(0, 9), st.integers(1, 10), st.sampled_from([401, 2048, 100_000]))
def test_a_split_takes_no_more_memory_and_holds_a_longer_context(blocks, page_bytes, window_page_bytes, context):
    if split := WindowLayout.of(blocks, Sizes(16, 32, context, 100, page_bytes, window_page_bytes)):
        assert split.pages * page_bytes + split.window_pages * window_page_bytes <= blocks * (
            page_bytes + window_page_bytes
        )
        assert split.pages > blocks >= split.window_pages > (100 + split.step_rows) / 16
        assert split.window_pages >= int(0.9 * blocks) or blocks * 16 <= context
    else:
        assert blocks < 90


def test_a_window_of_half_the_context_costs_no_window_pages(make_engine):
    assert Inside(make_engine(tiny.model("gemma2", sliding_window=1024))).pool.window_pages is None
