"""Default options reuse only prefixes, and reuse away from the prefix happens only where it is asked for."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.inside import Inside
from kvboost_triton import KVBoost, RecomputeStrategy
from kvboost_triton.cli import main
from tests.support import shared_cache, tiny
from tests.support.examples import examples

A = tiny.tokens(200, 1)
B = tiny.tokens(150, 2)
NEW = tiny.tokens(100, 3)
HEADER = tiny.tokens(20, 4)
QUESTION = tiny.tokens(15, 5)
SHUFFLED = HEADER + B + A + QUESTION
TIERS = "pool", "host", "disk", shared_cache.REMOTE


def warmed(engine):
    Inside(engine).poison()
    for text in HEADER, A, B:
        engine.warm(text)
    return engine


def assert_only_the_prefix_was_reused(result, model):
    assert (result.cached_tokens, result.recomputed_tokens) == (len(HEADER), 0)
    tiny.assert_as_hf(result, model, SHUFFLED, 3)


def assert_the_documents_were_moved(result, model):
    assert not result.exact
    assert result.cached_tokens + result.recomputed_tokens == len(HEADER + B + A)
    assert (torch.from_numpy(result.first_token_logits) - tiny.hf_logits(model, SHUFFLED)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("engine_options", "request_options"),
    [
        ({}, {}),
        ({}, {"mode": "chunk_kv_reuse"}),
        ({}, {"exact_only": False}),
        ({"recompute_strategy": None, "recompute_ratio": None, "overlap_k": 2}, {}),
        ({"approximate_reuse": True}, {"approximate_reuse": False}),
        ({"approximate_reuse": True}, {"exact_only": True}),
        ({"approximate_reuse": True}, {"mode": "prefix_cache"}),
        ({"approximate_reuse": True, "exact_only": True}, {}),
        ({"exact_only": True}, {"approximate_reuse": True}),
        ({"recompute_strategy": "query"}, {"approximate_reuse": False}),
        ({"recompute_strategy": "query", "approximate_reuse": False}, {}),
        ({"recompute_ratio": 0.2, "approximate_reuse": False}, {}),
    ],
    ids=str,
)
def test_approximate_reuse_is_off(engine_options, request_options, make_engine, llama):
    engine = warmed(make_engine(**engine_options))
    assert_only_the_prefix_was_reused(engine.generate(SHUFFLED, 3, **request_options), llama)
    assert engine.cache_stats()["approximate_hits"] == 0


@pytest.mark.parametrize(
    ("engine_options", "request_options"),
    [
        ({"approximate_reuse": True}, {}),
        ({"approximate_reuse": True}, {"approximate_reuse": None}),
        ({}, {"approximate_reuse": True}),
        ({"recompute_ratio": 0.2}, {}),
        ({"recompute_ratio": 0}, {}),
        *(({"recompute_strategy": strategy.value}, {}) for strategy in RecomputeStrategy),
    ],
    ids=str,
)
def test_approximate_reuse_is_on(engine_options, request_options, make_engine, llama):
    engine = warmed(make_engine(**engine_options))
    assert_the_documents_were_moved(engine.generate(SHUFFLED, 3, **request_options), llama)
    assert engine.cache_stats()["approximate_hits"] > 0


def test_a_request_that_turns_it_on_gets_the_engines_strategy(make_engine):
    engine = warmed(make_engine(approximate_reuse=False, recompute_strategy="none", overlap_k=0))
    result = engine.generate(SHUFFLED, 1, approximate_reuse=True)
    assert (result.cached_tokens, result.recomputed_tokens) == (len(HEADER + B + A), 0)


@pytest.mark.parametrize(
    ("flags", "approximate"),
    [
        ("", False),
        ("--approximate-reuse", True),
        ("--recompute-strategy auto", True),
        ("--recompute-ratio 0.2", True),
        ("--recompute-strategy query --no-approximate-reuse", False),
        ("--approximate-reuse --exact-only", False),
    ],
)
def test_the_flags(flags, approximate, make_engine, llama, monkeypatch):
    """The command makes its engine from the flags. Before it asks its own question, the engine is asked ours."""
    results = []

    def from_pretrained(name, **options):
        engine = warmed(KVBoost(llama, tiny.TOKENIZER, num_blocks=64, **options))
        results.append(engine.generate(SHUFFLED, 3))
        return engine

    monkeypatch.setattr(KVBoost, "from_pretrained", from_pretrained)
    assert main(["generate", "text", "--max-new-tokens", "1", *flags.split()]) == 0
    (result,) = results
    (assert_the_documents_were_moved if approximate else assert_only_the_prefix_was_reused)(result, llama)


def test_one_prompts_text_shows_in_anothers_logits_only_with_approximate_reuse(make_engine, llama):
    prompt = HEADER + A + QUESTION
    leaks = {}
    for approximate in False, True:
        logits = []
        for secret in 10, 11:
            engine = make_engine()
            engine.generate([*HEADER[:10], *[secret] * 10, *A], 1)
            result = engine.generate(prompt, 1, approximate_reuse=approximate)
            assert result.cached_tokens + result.recomputed_tokens == 10 + approximate * len(A)
            logits.append(result.first_token_logits)
        leaks[approximate] = abs(logits[0] - logits[1]).max()
    assert leaks[False] == 0
    assert leaks[True] > 0.01


@pytest.fixture
def tier_options(tier, request, tmp_path, sure_hits):
    """The options that turn on a tier which outlives its engine."""
    if tier == "remote":
        return {"remote_cache_url": request.getfixturevalue("shared").url}
    return {"disk_cache_dir": tmp_path} if tier == "disk" else {}


@pytest.fixture
def through_tier(tier, tier_options, llama):
    """Runs `write` on an engine, and returns one that has that KV only in `tier`: a new one, for a disk or a server."""
    engines = []

    def start():
        engines.append(KVBoost(llama, tiny.TOKENIZER, chunk_size=32, num_blocks=256, **tier_options))
        Inside(engines[-1]).poison()
        return engines[-1]

    def through_tier(write):
        engine = start()
        write(engine)
        if tier == "host":
            Inside(engine).demote()
        if tier_options:
            engine.close()
            return start()
        return engine

    yield through_tier
    for engine in engines:
        engine.close()


def assert_read_from(tier, engine):
    stats = engine.cache_stats()
    assert [name for name in ("host", "disk", "remote") if stats[f"{name}_hits"]] == ([] if tier == "pool" else [tier])


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("reader", ["warm", "generate"])
def test_text_cached_while_it_was_off_is_found_when_a_request_turns_it_on(reader, tier, through_tier, llama):
    def write(engine):
        engine.warm(HEADER)
        for text in A, [*NEW[:37], *B]:
            getattr(engine, reader)(text)

    engine = through_tier(write)
    assert_the_documents_were_moved(engine.generate(SHUFFLED, 3, approximate_reuse=True), llama)
    assert_read_from(tier, engine)


@pytest.mark.parametrize("tier", TIERS)
def test_a_default_request_that_reads_the_start_of_a_text_does_not_hide_the_rest(tier, through_tier, llama):
    engine = through_tier(warmed)
    for text in A, B:
        assert engine.generate([*text[:80], 257], 1).cached_tokens == 80
    assert_the_documents_were_moved(engine.generate(SHUFFLED, 3, approximate_reuse=True), llama)
    assert_read_from(tier, engine)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("asked", ["the same prompt", "the next turn", "its new text"])
def test_approximate_kv_never_reaches_a_default_request(asked, tier, through_tier, llama):
    prompt = HEADER + B + A + NEW
    answer = []

    def write(engine):
        result = warmed(engine).generate(prompt, 40, approximate_reuse=True)
        assert not result.exact
        answer.extend(result.output_token_ids)

    engine = through_tier(write)
    # NEW was only ever computed after moved text. This shows that its KV is there, and brings it into the index.
    found = engine.generate([258] * 9 + NEW + QUESTION, 1, approximate_reuse=True)
    assert not found.exact
    assert found.cached_tokens + found.recomputed_tokens >= 96  # its three whole chunks
    assert_read_from(tier, engine)

    later = {"the same prompt": prompt, "the next turn": prompt + answer + QUESTION, "its new text": NEW + answer}[
        asked
    ]
    result = engine.generate(later, 3)
    tiny.assert_as_hf(result, llama, later, 3)
    if asked == "its new text":
        assert result.cached_tokens == 0
    else:  # the first tokens of B were computed again, after nothing but the exact header
        assert len(HEADER) <= result.cached_tokens < len(HEADER + B)


@pytest.mark.parametrize("step_size", [0, 30])
@pytest.mark.parametrize("approximate_first", [False, True])
def test_requests_of_both_kinds_in_one_step(approximate_first, step_size, make_engine, llama):
    engine = warmed(make_engine(prefill_chunk_size=step_size))
    other = NEW[:20] + B + A + QUESTION
    # An approximate request that comes after the same prompt would find all of it as an exact prefix.
    requests = [(other, True), (other, False)] if approximate_first else [(SHUFFLED, False), (other, True)]
    submitted = [(prompt, {"max_new_tokens": 8, "approximate_reuse": flag}) for prompt, flag in requests]
    for (prompt, approximate), generation in zip(requests, Inside(engine).submit_together(submitted), strict=True):
        assert generation.result().exact != approximate
        if not approximate:
            tiny.assert_as_hf(generation.result(), llama, prompt, 8)


_parts = st.sampled_from([A, B, A[50:], NEW, HEADER, QUESTION, [257]])
_prompts = st.lists(_parts, min_size=1, max_size=4).map(lambda parts: [token for part in parts for token in part])


@examples(25)
@given(
    batches=st.lists(st.lists(st.tuples(_prompts, st.booleans()), min_size=1, max_size=3), min_size=1, max_size=3),
    strategy=st.sampled_from(RecomputeStrategy),
    pages=st.sampled_from([60, 400]),
    step_size=st.sampled_from([0, 45]),
)
def test_a_default_answer_is_transformers_own_whatever_was_asked_earlier(batches, strategy, pages, step_size, llama):
    options = {"num_blocks": pages, "prefill_chunk_size": step_size, "recompute_strategy": strategy}
    with KVBoost(llama, tiny.TOKENIZER, chunk_size=32, approximate_reuse=False, **options) as engine:
        assert not warmed(engine).generate(SHUFFLED, 1, approximate_reuse=True).exact
        for batch in batches:
            requests = [(prompt, {"max_new_tokens": 6, "approximate_reuse": flag or None}) for prompt, flag in batch]
            for (prompt, approximate), generation in zip(batch, Inside(engine).submit_together(requests), strict=True):
                result = generation.result()
                if not approximate:
                    tiny.assert_as_hf(result, llama, prompt, 6)
        for prompt, _ in batches[-1]:
            tiny.assert_as_hf(engine.generate(prompt, 2), llama, prompt, 2)
        assert engine.generate(prompt, 1).cached_tokens == len(prompt) - 1
        tiny.assert_idle(engine)


def test_smollm_gives_a_reordered_prompt_transformers_own_answer(smol, make_engine):
    model, tokenizer = smol
    north, south = (
        " ".join(f"Train {number} to the {way} leaves from platform {number**2 % 9 + 1}." for number in numbers)
        for way, numbers in [("north", range(10, 22)), ("south", range(50, 62))]
    )

    def prompt(first, second, number):
        question = f"Question: from which platform does train {number} to the north leave?"
        answer = f"Answer: Train {number} to the north leaves from platform"
        return tokenizer.encode(f"{first}\n\n{second}\n\n{question}\n{answer}")

    engine = make_engine(model, tokenizer, num_blocks=128)
    engine.generate(prompt(north, south, 11), 1)
    reordered = prompt(south, north, 19)
    assert not engine.generate(reordered, 3, approximate_reuse=True).exact
    tiny.assert_as_hf(engine.generate(reordered, 3), model, reordered, 3)
