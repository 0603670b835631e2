"""The host tier, and quantisation on the way to it."""

import dataclasses
from collections import Counter

import pytest

from bench.inside import Inside
from bench.tiers import quantisation_kl, texts
from kvboost_triton.runtime.verify import compare
from tests.support import tiny

A = tiny.tokens(100, 1)
B = tiny.tokens(100, 2)
ROW = 512  # a token's bytes in the tiny Llama
BACKENDS = ["torch", pytest.param("triton", marks=pytest.mark.gpu)]


def demote(engine):
    Inside(engine).demote()
    Inside(engine).poison()


def count_launches(engine):
    pool = Inside(engine).pool
    counts = Counter()

    def counting(name, kernel):
        return lambda *args: counts.update({name: 1, f"{name} tokens": int((args[1] >= 0).sum())}) or kernel(*args)

    names = "quantise", "dequantise", "paged_gather"
    pool.ops = dataclasses.replace(pool.ops, **{name: counting(name, getattr(pool.ops, name)) for name in names})
    return counts


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("backend", BACKENDS)
def test_what_leaves_the_pool_comes_back_exactly(backend, make_engine, llama):
    engine = make_engine(num_blocks=8, backend=backend)
    for text, length, cached in (A, 100, 0), (B, 100, 0), (A, 100, 99), (B, 45, 44):
        result = engine.generate(text[:length], 2)
        tiny.assert_as_hf(result, llama, text[:length], 2)
        assert result.cached_tokens == cached
    assert engine.cache_stats()["host_hits"] >= 4


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("bits", "kl"), [(16, 1e-9), (8, 2e-3), (4, 0.5)])
def test_prefixes_and_moved_spans_from_the_host(bits, kl, backend, make_engine):
    model = tiny.model("phi", num_hidden_layers=1)  # in one layer, moving costs nothing
    engine = make_engine(model, kv_cache_bits=bits, backend=backend, recompute_strategy="none", overlap_k=0)
    for prompt, cached in (A[:70] + B[3:] + [9], 167), ([*A[:37], 9], 37):
        engine.reset_cache()
        engine.warm(A)
        engine.warm(B)
        demote(engine)
        result = engine.generate(prompt, 1)
        assert result.cached_tokens == cached
        found = compare(engine.generate(prompt, 1, "baseline"), result).kl
        assert found < kl
        assert bits == 16 or found > 1e-9
    assert result.exact == (bits == 16)


def test_a_request_takes_a_handful_of_launches(make_engine):
    engine = make_engine(kv_cache_bits=4)
    engine.warm(tiny.tokens(1000))
    counts = count_launches(engine)
    demote(engine)
    assert engine.generate(tiny.tokens(1001), 1).cached_tokens == 1000
    assert [counts[name] for name in ("quantise", "dequantise", "paged_gather")] == [1, 1, 2]  # the sinks, each way


def test_no_token_is_quantised_twice_and_provenance_passes_on(make_engine):
    engine = make_engine(kv_cache_bits=8)
    engine.warm(A[:40])
    counts = count_launches(engine)
    for length in 50, 75, 100:
        demote(engine)
        assert not engine.generate(A[:length], 1, "prefix_cache").exact
    demote(engine)
    assert counts["quantise tokens"] == 100 - 4
    assert engine.generate(A, 1, "baseline").exact


@pytest.mark.parametrize(("bits", "size"), [(16, 100 * ROW), (8, 4 * ROW + 4 * 4 * 1216), (4, 4 * ROW + 4 * 4 * 704)])
def test_reported_bytes_are_the_real_bytes(bits, size, make_engine):
    engine = make_engine(kv_cache_bits=bits)
    engine.warm(A)
    demote(engine)
    stats = engine.cache_stats()
    assert (stats["host_bytes"], stats["host_chunks"], stats["hot_memory_mb"]) == (size, 4, size / 1e6)


@pytest.mark.parametrize(("spare", "kept"), [(0, 64), (-1, 32)])
def test_a_gpus_host_budget_holds_to_the_byte(spare, kept, make_engine, monkeypatch):
    monkeypatch.setattr("kvboost_triton.device.has_own_memory", lambda device: True)
    engine = make_engine(max_cache_bytes=64 * ROW + spare)
    assert engine.warm(A).chunks_stored == 4  # the pool is outside the budget
    demote(engine)
    assert sum(map(len, Inside(engine).store.host.arena._slabs)) <= 64 * ROW + spare
    assert engine.generate(A, 1).cached_tokens == kept


def test_on_the_cpu_quantising_makes_room_within_one_budget(make_engine):
    found = {}
    for bits in 16, 4:
        engine = make_engine(device="cpu", max_cache_bytes=100 * ROW, kv_cache_bits=bits)
        engine.warm(tiny.tokens(400))
        assert engine.cache_stats()["hot_memory_mb"] <= 100 * ROW / 1e6
        found[bits] = engine.generate(tiny.tokens(401), 1).cached_tokens
    assert found == {16: 96, 4: 400}


def test_a_system_prompt_in_steady_use_outlasts_a_flood_of_both_tiers(make_engine):
    engine = make_engine(num_blocks=12, max_cache_bytes=400 * ROW, recency_window_chunks=0)
    for _ in range(3):
        engine.generate([*A[:64], 1], 1)
    for document in range(60):
        engine.warm(tiny.tokens(64, 100 + document))
        if document % 10 == 9:  # by which time the flood has been more than both tiers hold
            assert engine.generate([*A[:64], 1], 1).cached_tokens == 64
    assert engine.generate([*tiny.tokens(64, 150), 1], 1).cached_tokens == 0


def test_chunks_know_the_norm_of_their_keys(engine):
    engine.warm(A[:32])
    (chunk,) = Inside(engine).store.index.chunks.values()
    keys = Inside(engine).kv[1, 0, chunk.pages.tolist()]
    assert chunk.key_norm == pytest.approx(float(keys.norm(dim=(2, 3)).mean()), rel=1e-5)


def test_a_failed_copy_to_the_host_is_a_miss_with_one_warning(make_engine, llama, monkeypatch):
    def fail(*args):
        raise RuntimeError("no")

    engine = make_engine(num_blocks=7)
    monkeypatch.setattr("kvboost_triton.kv.transfer.Transfer.save", fail)
    with pytest.warns(UserWarning, match="could not be copied") as warned:
        for text in A, B, A:
            result = engine.generate(text, 2)
            tiny.assert_as_hf(result, llama, text, 2)
    assert (len(warned), result.cached_tokens) == (1, 0)


@pytest.mark.parametrize("bits", [8, 4])
def test_verify_correctness_goes_through_the_quantised_tier(bits, make_engine):
    engine = make_engine(kv_cache_bits=bits)
    (check,) = engine.verify_correctness([A], 2).checks
    assert check.reuse == 0.99
    assert check.kl > 1e-7
    assert engine.cache_stats()["host_hits"] == 4
    assert not make_engine(kv_cache_bits=bits, max_cache_bytes=0).verify_correctness([A], 2)


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.0001), (4, 0.002)])
def test_smollm_keeps_its_distribution(bits, limit, smol):
    kl = quantisation_kl(*smol, bits, texts()["prose and code"])
    assert 0 < kl.mean() <= limit


@pytest.mark.parametrize("pages", [256, 6])
def test_exact_only_takes_nothing_quantised(pages, make_engine, llama):
    engine = make_engine(kv_cache_bits=4, num_blocks=pages)
    prompt = tiny.tokens(150)
    engine.warm(prompt)
    demote(engine)
    assert not engine.generate(prompt, 2).exact
    tiny.assert_as_hf(engine.generate(prompt, 5, exact_only=True), llama, prompt, 5)


def test_an_answer_that_began_exactly_stays_so_through_preemption(make_engine, llama):
    engine = make_engine(kv_cache_bits=4, num_blocks=10)
    prompts = [tiny.tokens(40, seed) for seed in range(3)]
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 80), strict=True):
        tiny.assert_as_hf(result, llama, prompt, 80)
    assert engine.paged_stats()["preemptions"] > 0
