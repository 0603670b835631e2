"""One case of each of the engine's features on a GPU. Each shows that its feature was used, and compiles nothing late.

Graphs, streams, fusion and the families have files of their own.
"""

import copy
import json

import pytest
import torch

from bench.inside import Inside
from kvboost_triton import KVBoost, SpeculativeConfig, StreamingConfig, install_flash_attention
from tests.support import families, tiny
from tests.support.families import assert_as_hf

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("late_compilations")]
TEXT = tiny.tokens(100, 1)
OTHER = tiny.tokens(70, 2)
QUESTION = tiny.tokens(12, 3)


def error_of(result, model, prompt):
    return float((torch.from_numpy(result.first_token_logits) - tiny.hf_logits(model, prompt)).abs().max())


def test_chunked_prefill_and_preemption(make_engine, llama):
    engine = make_engine(num_blocks=7, prefill_chunk_size=24)
    prompts = [TEXT[:28], OTHER[:29], QUESTION]
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 22), strict=True):
        assert_as_hf(result, llama, prompt)
    assert engine.paged_stats()["preemptions"] > 0


def test_every_strategy_repairs_moved_text(make_engine, llama):
    prompt = QUESTION + OTHER + TEXT + QUESTION[::-1]
    errors = {}
    for strategy in "none", "auto", "query", "cacheblend", "selective":
        engine = make_engine(recompute_strategy=strategy, recompute_ratio=None if strategy == "auto" else 0.7)
        engine.warm(TEXT)
        engine.warm(OTHER)
        result = engine.generate(prompt, 2)
        assert (result.exact, result.cached_tokens + result.recomputed_tokens) == (False, 170)
        errors[strategy] = error_of(result, llama, prompt)
    assert errors.pop("none") > max(errors.values())


def test_a_request_turns_approximate_reuse_on_in_an_exact_engine(make_engine, llama):
    engine = make_engine()
    engine.warm(TEXT)
    moved = engine.generate(OTHER[:9] + TEXT + QUESTION, 2, approximate_reuse=True)
    assert (moved.exact, moved.cached_tokens + moved.recomputed_tokens) == (False, 100)
    assert_as_hf(engine.generate(OTHER[:9] + TEXT + QUESTION, 2), llama, OTHER[:9] + TEXT + QUESTION)


@pytest.mark.usefixtures("sure_hits")
@pytest.mark.parametrize(
    ("tier", "bits"), [("host", 4), ("disk", 8), pytest.param("remote", 16, marks=pytest.mark.slow)]
)
def test_a_hit_in_a_lower_tier(tier, bits, make_engine, llama, request, tmp_path):
    options = {"kv_cache_bits": bits, "disk_cache_dir": tmp_path if tier == "disk" else None}
    if tier == "remote":
        options["remote_cache_url"] = request.getfixturevalue("shared").url
    (engine := make_engine(**options)).warm(TEXT)
    engine.flush()
    Inside(engine).demote()
    engine = engine if tier == "host" else make_engine(**options)
    result = engine.generate(TEXT + QUESTION, 2)
    assert (result.cached_tokens, result.exact, engine.cache_stats()[f"{tier}_hits"]) == (100, bits == 16, 4)
    assert error_of(result, llama, TEXT + QUESTION) < {16: 2e-4, 8: 0.1, 4: 2}[bits]


def test_a_context_past_the_pool(make_engine, llama):
    engine = make_engine(num_blocks=4, prefill_chunk_size=40)
    assert_as_hf(engine.generate(TEXT + OTHER, 3), llama, TEXT + OTHER)
    assert engine.paged_stats()["overflow_tokens"] > 100


def test_sliding_windows_take_less_of_the_pool(make_engine):
    engine = make_engine(model := families.model("gpt_oss"), num_blocks=24)
    prompt = tiny.tokens(400)
    assert_as_hf(engine.generate(prompt, 3), model, prompt)
    assert (len(prompt) > 24 * 16, engine.paged_stats()["overflow_tokens"]) == (True, 0)


@pytest.mark.usefixtures("sure_hits")
def test_a_recurrent_snapshot_from_the_disk(tmp_path):
    model = families.model("qwen3_5_text")
    for cached in 0, 92:
        with KVBoost(model, tiny.TOKENIZER, num_blocks=32, disk_cache_dir=tmp_path) as engine:
            assert_as_hf(result := engine.generate(TEXT, 3), model, TEXT)
        assert result.cached_tokens == cached


@pytest.mark.parametrize("with_model", [False, True], ids=["prompt lookup", "draft model"])
def test_speculation(with_model, make_engine, llama, tmp_path):
    draft = tiny.saved(llama, tmp_path) if with_model else None
    engine = make_engine(speculative_config=SpeculativeConfig(draft))
    Inside(engine).scheduler.speculator.proposer.cost = 0.0
    options = {} if with_model else {"logit_bias": {7: 100}}  # so that the answer repeats itself
    assert engine.generate(QUESTION, 16, **options).output_token_ids == (
        tiny.hf_generate(llama, QUESTION, 16) if with_model else [7] * 16
    )
    assert engine.cache_stats()["accepted_tokens"] > 5


def test_streamed_layers_and_an_embedding_on_the_host(make_engine, llama):
    engine = make_engine(streaming_config=StreamingConfig(keep_first_k=1))
    assert_as_hf(engine.generate(TEXT, 3), llama, TEXT)
    assert (Inside(engine).plan.streamed, Inside(engine).module.model.embed_tokens.weight.is_cpu) == ((1,), True)


def test_adapters_beside_the_plain_model(make_engine, llama, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    (adapted := peft.get_peft_model(copy.deepcopy(llama), settings)).save_pretrained(tmp_path)
    (engine := make_engine()).load_adapter("name", tmp_path)
    results = engine.generate_batch([TEXT] * 2, 4, adapter=["name", None])
    for result, model in zip(results, (adapted.merge_and_unload(), llama), strict=True):
        assert_as_hf(result, model, TEXT)
    assert engine.paged_stats()["graph_steps"] > 0


def test_sampling_log_probabilities_and_a_processor(engine, llama):
    options = {"do_sample": True, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3, "logprobs": 2}
    alone = engine.generate(QUESTION, 6, **options, prompt_logprobs=1)
    assert engine.generate_batch([OTHER, QUESTION], 6, **options)[1].output_token_ids == alone.output_token_ids
    for scored, before in (alone.logprobs[0], QUESTION), (alone.prompt_logprobs[-1], QUESTION[:-1]):
        expected = tiny.hf_logits(llama, before).log_softmax(0)[scored.token_id]
        assert scored.logprob == pytest.approx(float(expected), abs=2e-4)

    processors = [lambda ids, scores: scores.roll(1, 1)]
    expected = tiny.hf_generate(llama, QUESTION, 4, logits_processor=processors)
    assert engine.generate(QUESTION, 4, logits_processor=processors).output_token_ids == expected


@tiny.needs("llguidance")
def test_a_schema(engine):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    answer = engine.generate(QUESTION, 30, json_schema=schema | {"additionalProperties": False}).output_text
    assert json.loads(answer) in ({"a": True}, {"a": False})


@pytest.mark.simulator
def test_a_step_that_runs_out_of_memory_is_tried_again_in_halves(make_engine):
    model = tiny.model("llama", intermediate_size=1 << 14, num_hidden_layers=1)
    prompt = tiny.tokens(400)
    engine = make_engine(model, cuda_graphs=False)
    engine.generate(QUESTION, 1)
    torch.cuda.empty_cache()
    hog = torch.empty(torch.cuda.mem_get_info()[0] - (30 << 20), dtype=torch.uint8, device=tiny.DEVICE)
    result = engine.generate(prompt, 2)
    del hog
    assert_as_hf(result, model, prompt)
    assert engine.paged_stats()["out_of_memory_retries"] > 0


@torch.no_grad()
def test_flash_attention_without_the_engine(llama):
    model = copy.deepcopy(llama)
    ids = torch.tensor([TEXT], device=tiny.DEVICE)
    assert install_flash_attention(model) == 2
    torch.testing.assert_close(model(ids).logits, llama(ids).logits, atol=2e-4, rtol=0)


@tiny.needs("fastapi")
def test_the_server(llama, tmp_path, serving):
    import httpx

    flags = "--model", tiny.saved(llama, tmp_path), "--max-batch-size", "2", "--num-blocks", "64"
    with serving(*flags) as server, httpx.Client(base_url=server.url, timeout=60) as client:
        for cached in 0, 11:
            answer = client.post("/v1/completions", json={"prompt": QUESTION, "max_tokens": 3, "temperature": 0}).json()
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert client.get("/v1/stats").json()["graph_steps"] == 6  # every step, as all were captured at the start
    tokens = QUESTION + tiny.hf_generate(llama, QUESTION, 3)
    assert (text := answer["choices"][0]["text"]) and tiny.TOKENIZER.decode(tokens).endswith(text)
