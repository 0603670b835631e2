"""Models with recurrent layers: their states in a batch, and the snapshots that later requests resume from."""

import copy
import logging

import numpy as np
import pytest
import torch
import transformers

from bench import models
from bench.inside import Inside, bare_runner
from kvboost_triton import KVBoost, SpeculativeConfig, StreamingConfig
from kvboost_triton.backend import registry
from kvboost_triton.cli import main
from kvboost_triton.kv.spec import UnsupportedModel
from kvboost_triton.loading import memory
from kvboost_triton.loading.placement import Placed
from kvboost_triton.options import EngineOptions
from kvboost_triton.reuse import recurrent
from tests.support import families, shared_cache, tiny
from tests.support.families import MIXERS, assert_as_hf

TEXT = tiny.tokens(150, 1)
OTHER = tiny.tokens(100, 2)
QUESTION = tiny.tokens(15, 3)
THINKING = copy.deepcopy(tiny.TOKENIZER)
THINKING.chat_template = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content.split('</think>')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>{% endif %}"
)


@pytest.fixture(scope="module")
def hybrid():
    """A snapshot weighs as much as 271 tokens, so that the regular ones are too far apart to help."""
    return families.model("qwen3_5_text", linear_key_head_dim=64, linear_value_head_dim=64)


@pytest.fixture(params=["pool", "host", "disk", "straight to disk", shared_cache.REMOTE])
def asked(request, hybrid, tmp_path, sure_hits):
    """Answers a prompt exactly, with all earlier snapshots in one tier. With storage, it restarts each time."""
    tier = request.param
    options = {"chunk_size": 32, "num_blocks": 256}
    if tier == "remote":
        options["remote_cache_url"] = request.getfixturevalue("shared").url
    elif "disk" in tier:
        options |= {"disk_cache_dir": tmp_path, "num_blocks": 256 if tier == "disk" else 60}
    engines = [KVBoost(hybrid, THINKING, **options)]

    def ask(prompt, count=4, warm=False):
        if tier == "host":
            Inside(engines[-1]).demote()
        elif tier != "pool":
            engines[-1].close()
            engines.append(KVBoost(hybrid, THINKING, **options))
        if warm:
            return engines[-1].warm(prompt)
        result = engines[-1].generate(prompt, count)
        assert_as_hf(result, hybrid, ids_of(prompt))
        return result

    yield ask
    with engines[-1] as engine:
        tiny.assert_idle(engine)


def ids_of(prompt):
    if isinstance(prompt[0], dict):
        return THINKING.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    return prompt


def said(role, text):
    return {"role": role, "content": text}


def computed(result):
    return result.prompt_tokens - result.cached_tokens


def snapshots_of(engine):
    return sorted(chunk.stop for chunk in Inside(engine).store.index.chunks.values() if chunk.is_snapshot)


@pytest.mark.parametrize("kind", families.matrix(families.RECURRENT))
def test_cold_warm_and_batched_from_a_checkpoint(kind, tmp_path):
    model = families.model(kind)
    options = {"chunk_size": 32, "num_blocks": 128, "prefill_chunk_size": 60}
    with KVBoost.from_pretrained(tiny.saved(model, tmp_path), dtype="float32", **options) as engine:
        Inside(engine).poison()
        first = engine.generate(TEXT, 3)
        prompts = [TEXT, TEXT + first.output_token_ids + QUESTION, OTHER[:3], TEXT + QUESTION, OTHER]
        results = [first, *engine.generate_batch(prompts[1:], [9, 30, 2, 5])]
        for prompt, result in zip(prompts, results, strict=True):
            assert_as_hf(result, model, prompt)
        assert [result.cached_tokens for result in results[:3]] == [0, 152, 0]
        assert results[3].cached_tokens >= 128
        assert Inside(engine).statuses["fused modules"].cause in (None, "")
        tiny.assert_idle(engine)


def test_the_next_turn_computes_only_what_is_new(asked):
    answer = asked(TEXT, 20).output_token_ids
    assert computed(asked(TEXT + answer + QUESTION)) == 1 + len(QUESTION)


def test_so_it_does_when_the_template_drops_the_thinking(asked):
    chat = [said("user", "Which rivers flow into the North Sea? " * 5)]
    for _ in range(2):
        asked(chat, 40)
        turn = [said("assistant", "Let me see.</think>The Rhine."), said("user", "And which others?")]
        chat += turn
        assert computed(asked(chat)) == len(ids_of(turn))


@pytest.mark.parametrize("length", [5, 70, 333])
def test_a_system_prompt_and_a_repeated_prompt(length, asked):
    system = [said("system", ("Be brief. " * 40)[:length])]
    extra = []
    asked([*system, said("user", "Why is the sky blue? " * 4)])
    for question in "How far is the moon?", "Why is the sky blue? " * 4:
        result = asked([*system, said("user", question)])
        extra.append(computed(result) - (len(question) + len("_[assistant]<think>") if "moon" in question else 1))
    assert extra == [0, len("[assistant]<think>") - 1]


@pytest.mark.parametrize("shots", [0, 1])
def test_warming_messages_that_a_template_refuses_alone_or_ends_otherwise(shots, make_engine, hybrid):
    tokenizer = copy.deepcopy(THINKING)
    tokenizer.chat_template = (
        "{{ raise_exception('No user query') if messages | length < 2 }}"
        "{% for message in messages %}[{{ message.role }}]"
        "{{ '<think></think>' if loop.last and message.role == 'assistant' }}{{ message.content }}</s>{% endfor %}"
    )
    chat = [said("system", "Be brief. " * 9), *[said("user", "2 + 2?"), said("assistant", "It is 4. " * 9)] * shots]
    (engine := make_engine(hybrid, tokenizer)).warm(chat)
    assert computed(engine.generate([*chat, said("user", "Why?")], 1)) <= len("Why?_") + recurrent.END_MARGIN


def test_under_pressure_each_chat_keeps_its_latest_snapshot(make_engine, hybrid):
    engine = make_engine(hybrid, THINKING, num_blocks=60, max_cache_bytes=600_000)
    counts = set()
    chats = [[said("system", "Be brief. " * 4), said("user", f"{number} rivers, please. " * 4)] for number in range(3)]
    for turn in range(4):  # which take 13 snapshots, where there is room for 6
        for chat in chats:
            result = engine.generate(chat, 12)
            counts |= {computed(result)} if turn else set()
            chat += [said("assistant", "The Rhine."), said("user", "And which others? " * 2)]
    assert counts == {len(ids_of(chats[0][-2:]))}


def test_a_warmed_text_and_repeated_ids(asked):
    asked(TEXT, warm=True)
    assert computed(asked(TEXT + OTHER)) == len(OTHER) + recurrent.END_MARGIN
    assert computed(asked(TEXT + OTHER)) == recurrent.END_MARGIN


def test_a_branch_pays_once(asked):
    asked(TEXT + OTHER)
    assert [asked(TEXT[:117] + tiny.tokens(50, seed)).cached_tokens for seed in (4, 5, 6)] == [0, 117, 117]


def test_a_batch_computes_its_shared_start_once(make_engine, hybrid):
    prompts = [TEXT + tiny.tokens(50, seed) for seed in range(4, 8)]
    results = make_engine(hybrid).generate_batch(prompts, 3)
    assert [result.cached_tokens for result in results] == [0, 150, 150, 150]
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_hf(result, hybrid, prompt)


def test_regular_snapshots_weigh_less_than_the_kv_and_take_no_second_pass(make_engine, hybrid):
    engine = make_engine(hybrid)
    prompt = tiny.tokens(1900)
    with tiny.watching_steps(engine) as steps:
        engine.warm(prompt)
    assert sum(len(rows) for step in steps for rows in step) == 1900
    assert snapshots_of(engine) == [576, 1152, 1728, 1892]
    assert 3 * Inside(engine).pool.states.rows < 1728
    assert engine.generate(prompt[:1300] + QUESTION, 1).cached_tokens == 1152


def test_snapshots_count_against_the_budgets(make_engine, hybrid):
    engine = make_engine(hybrid, num_blocks=80, max_cache_bytes=400_000)
    for seed in range(12):
        engine.generate(tiny.tokens(60, seed), 2)
    stats = engine.cache_stats()
    assert stats["evictions"] > 0
    assert 0 < len(snapshots_of(engine)) <= (80 * 16 * 256 + 400_000) // Inside(engine).runner.spec.state_bytes
    assert engine.generate(tiny.tokens(60, 11), 2).cached_tokens == 52


def test_a_snapshot_is_never_quantised(make_engine, hybrid):
    engine = make_engine(hybrid, kv_cache_bits=4)
    engine.warm(TEXT)
    states = []
    inside = Inside(engine)
    for _ in range(2):
        inside.pool.states.layers[-1].fill_(torch.nan)
        with tiny.watching_steps(engine, lambda number: states.append(inside.pool.states.layers[-1].nansum(0))):
            result = engine.generate([*TEXT, len(states) + 1], 1)
        assert result.cached_tokens == 142
        inside.demote()
    assert torch.equal(*states) and states[0].any()
    assert not result.exact


def test_moved_text_is_off_and_that_is_said_once(make_engine, hybrid, caplog):
    with caplog.at_level(logging.INFO):
        engine = make_engine(hybrid, approximate_reuse=True)
        engine.warm(TEXT)
        result = engine.generate(QUESTION + TEXT + QUESTION, 2)
    assert (result.exact, result.cached_tokens, caplog.text.count("moved text is off")) == (True, 0, 1)


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_and_cancellation(kind, overlap, make_engine, monkeypatch):
    if overlap:
        tiny.overlap_steps(monkeypatch)
    model = families.model(kind)
    prompts = [tiny.tokens(40, seed) for seed in range(4)]
    engine = make_engine(model, num_blocks=14, prefill_chunk_size=25)
    Inside(engine).poison()
    with tiny.paused(engine, at_step=6) as reached:
        abandoned = engine.submit(OTHER, 500)
        reached()
        abandoned.cancel()
    assert abandoned.result().finish_reason == "cancelled"
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 50), strict=True):
        assert_as_hf(result, model, prompt)
    assert engine.paged_stats()["preemptions"] > 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("at", [0, 1, 3, 5])
def test_a_step_that_fails_halfway_spoils_no_state(at, overlap, make_engine, hybrid, monkeypatch):
    if overlap:
        tiny.overlap_steps(monkeypatch)
    engine = make_engine(hybrid, prefill_chunk_size=64)
    steps = []

    def fail(*args):
        steps.append(None)
        if len(steps) == at + 1:
            raise torch.OutOfMemoryError

    tiny.eager_layers(engine)[1].register_forward_hook(fail)
    for prompt, result in zip([TEXT, QUESTION], engine.generate_batch([TEXT, QUESTION], 8), strict=True):
        assert_as_hf(result, hybrid, prompt)
    assert_as_hf(result := engine.generate(TEXT, 3), hybrid, TEXT)
    assert result.cached_tokens == 142


@pytest.mark.usefixtures("small_buffers")
def test_past_the_pool(make_engine):
    model = families.model("nemotron_h")
    prompt = tiny.tokens(450)
    engine = make_engine(model, num_blocks=16, prefill_chunk_size=100)
    for least in 0, 442:
        assert_as_hf(result := engine.generate(prompt, 6), model, prompt)
        assert result.cached_tokens >= least
    assert engine.paged_stats()["overflow_tokens"] > 0


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize("noise", [0, 0.03])
def test_with_a_draft_model_and_streamed_layers(kind, noise, make_engine, tmp_path, monkeypatch):
    monkeypatch.setattr("kvboost_triton.speculative.speculator.STREAMED_DISCOUNT", 0.001)
    model = families.model(kind)
    draft = families.model(kind)
    draft.lm_head.weight += noise * torch.randn_like(draft.lm_head.weight)
    drafts = SpeculativeConfig(draft_model_id=str(tiny.saved(draft, tmp_path)))
    engine = make_engine(model, speculative_config=drafts, streaming_config=StreamingConfig(keep_first_k=1))
    assert_as_hf(first := engine.generate(TEXT, 60), model, TEXT)
    stats = engine.cache_stats()
    assert stats["accepted_tokens"] > 15
    assert (stats["accepted_tokens"] < stats["drafted_tokens"]) == bool(noise)
    assert_as_hf(result := engine.generate(prompt := TEXT + first.output_token_ids + QUESTION, 9), model, prompt)
    assert result.cached_tokens > 200


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid"])
def test_an_adapter_has_its_own_states(kind, make_engine, tmp_path):
    peft = pytest.importorskip("peft")
    model = families.model(kind)
    targets = ["in_proj_qkv", "in_proj_a", "in_proj", "q_proj"]
    adapted = peft.get_peft_model(
        families.model(kind), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    merged = adapted.merge_and_unload()
    with KVBoost.from_pretrained(tiny.saved(model, tmp_path), dtype="float32") as engine:
        engine.load_adapter("other", tmp_path / "adapter")
        for cached in 0, 142:
            running = Inside(engine).submit_together(
                [(TEXT, {"max_new_tokens": 4, "adapter": one}) for one in (None, "other")]
            )
            for generation, expected in zip(running, (model, merged), strict=True):
                assert_as_hf(result := generation.result(), expected, TEXT)
                assert result.cached_tokens == cached


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MIXERS)
def test_on_the_kernels_with_graphs(kind, make_engine):
    model = families.model(kind)
    engine = make_engine(model, backend="triton", chunk_size=16, num_blocks=24, max_batch_size=4)
    Inside(engine).poison()
    prompts = [TEXT[:27], OTHER[:2], OTHER[5:7]]  # so that each graph has rows of padding
    for _ in range(2):
        for prompt, result in zip(prompts, results := engine.generate_batch(prompts, 3), strict=True):
            assert_as_hf(result, model, prompt)
    assert results[0].cached_tokens == 19
    assert engine.paged_stats()["graph_steps"] >= 3


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2"])
def test_bfloat16_is_as_close_to_fp32_as_transformers_own(kind, make_engine):
    model = families.model(kind)
    errors = np.zeros(2)
    engine = make_engine(model, dtype="bfloat16")
    rounded = families.model(kind).bfloat16()
    for length in range(30, 150, 12):
        result = engine.generate(TEXT[:length], 1)
        exact = tiny.hf_logits(model, TEXT[:length])
        theirs = tiny.hf_logits(rounded, TEXT[:length])
        errors += [(torch.from_numpy(result.first_token_logits) - exact).norm(), (theirs - exact).norm()]
    assert result.cached_tokens == 126
    assert 0 < errors[0] < 2 * errors[1]


@tiny.real_size
@pytest.mark.parametrize(("shape", "kib", "mib"), [("Qwen3.6-27B", 64, 150), ("Nemotron-3-Nano", 6, 48)])
def test_the_pool_and_the_plan_agree_on_the_bytes(shape, kib, mib):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(models.config_of(shape), dtype=torch.bfloat16)
    plan = memory.make_plan(model, EngineOptions(num_blocks=1, max_batch_size=3), 2, 1 << 40)
    pool = bare_runner(Placed(model, torch.device("meta")), registry.load("torch"), 1).pool
    assert pool.page_bytes == plan.parts["KV pool"] == 16 * 1024 * kib
    assert (plan.parts["recurrent states"], round(pool.spec.state_bytes / 2**20)) == (8 * pool.spec.state_bytes, mib)


@tiny.needs("humanfriendly")
@pytest.mark.parametrize("kind", families.matrix(families.RECURRENT))
def test_doctor_counts_the_states(kind, tmp_path, capsys):
    families.config(kind).save_pretrained(tmp_path)
    assert main(["doctor", "--model", str(tmp_path), "--vram", "8GB"]) == 0
    output = capsys.readouterr().out
    assert output.count("recurrent states") == 2
    assert "a snapshot takes the room of" in output
    assert "CUDA graphs         on" in output


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (
            "jamba",
            {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
            "neither gated delta nets nor Mamba-2",
        )
    ],
)
def test_other_recurrent_layers_are_refused(kind, settings, cause):
    with pytest.raises(UnsupportedModel, match=cause):
        KVBoost(tiny.model(kind, **settings), tiny.TOKENIZER, strict=False)
