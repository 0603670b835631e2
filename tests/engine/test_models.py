"""Greedy output equals transformers' for every supported model, and the others are refused."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from bench import sweep
from bench.inside import Inside
from kvboost_triton import CPUPagedEngine, KVBoost
from kvboost_triton.hf import model_types
from tests.support import families, tiny


@pytest.mark.parametrize("kind", families.matrix([*tiny.ARCHITECTURES, *tiny.ROPE_TYPES]))
def test_cold_warm_and_batched(kind, make_engine):
    model = tiny.model(kind)
    engine = make_engine(model, prefill_chunk_size=50)
    prompt = tiny.tokens(75)
    cold = engine.generate(prompt, 12)
    tiny.assert_as_hf(cold, model, prompt, 12)
    assert cold.cached_tokens == 0

    longer = prompt[:70] + tiny.tokens(9, seed=1)
    warm = engine.generate(longer, 12)
    tiny.assert_as_hf(warm, model, longer, 12)
    assert warm.cached_tokens == 70

    prompts = [prompt[:37] + tiny.tokens(20, seed=2), tiny.tokens(3, seed=3), prompt]
    lengths = [5, 11, 8]
    results = engine.generate_batch(prompts, lengths)
    for result, text, length in zip(results, prompts, lengths, strict=True):
        tiny.assert_as_hf(result, model, text, length)
    assert [result.cached_tokens for result in results] == [37, 0, 74]


def test_every_tested_architecture_is_tested():
    assert {*tiny.ARCHITECTURES, "internlm2", "internlm3"} == model_types.PLAIN


@tiny.needs_kernels
@pytest.mark.parametrize("kind", families.matrix(["llama", "gemma2", "phi"]))
def test_on_the_kernels(kind, make_engine):
    model = tiny.model(kind)
    engine = make_engine(model, backend="triton")
    prompt = tiny.tokens(40)
    assert engine.backend == "triton"
    engine.warm(prompt[:21])
    prompts = [prompt, tiny.tokens(5, seed=1)]
    results = engine.generate_batch(prompts, [4, 2])
    tiny.assert_as_hf(results[0], model, prompts[0], 4)
    tiny.assert_as_hf(results[1], model, prompts[1], 2)
    assert results[0].cached_tokens == 21


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_are_as_close_to_fp32_as_transformers_own(dtype, llama, make_engine):
    engine = make_engine(dtype=dtype)
    prompt = tiny.tokens(60)
    engine.warm(prompt[:45])
    result = engine.generate(prompt, 1)
    exact = tiny.hf_logits(llama, prompt)
    theirs = tiny.hf_logits(tiny.model("llama").to(dtype), prompt)
    assert result.cached_tokens == 45
    assert 0 < (torch.from_numpy(result.first_token_logits) - exact).norm() < 2 * (theirs - exact).norm()
    assert llama.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:this model's keys cannot be re-rotated")  # phimoe's
@pytest.mark.parametrize("kind", ["longrope", "phi3", "phimoe"])
def test_longrope_regimes_do_not_mix(kind, make_engine):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        **tiny.ROPE_TYPES["longrope"],
        "original_max_position_embeddings": 48,
    }
    phi3 = {"original_max_position_embeddings": 48, "partial_rotary_factor": 1.0} if kind == "phi3" else {}
    if kind == "phimoe":
        rope |= {"short_mscale": 1.1, "long_mscale": 1.3}
    model = tiny.model(kind, rope_parameters=rope, **phi3)
    engine = make_engine(model)
    text = tiny.tokens(60)
    prompts = [text[:20], text[:44], text]  # short, crossing the limit as it decodes, and long
    for _ in range(2):
        results = engine.generate_batch(prompts, 10)
        for prompt, result in zip(prompts, results, strict=True):
            expected = list(prompt)
            for _ in range(10):
                expected.append(int(tiny.hf_logits(model, expected).argmax()))
            assert prompt + result.output_token_ids == expected
    assert [result.cached_tokens for result in results] == [19, 43, 59]


def test_dynamic_rope_forgets_earlier_calls_and_ends_at_its_limit(make_engine):
    model, fresh = (tiny.model("dynamic", max_position_embeddings=64) for _ in range(2))
    tiny.hf_logits(model, tiny.tokens(200))
    engine = make_engine(model)
    result = engine.generate(tiny.tokens(60), 20)
    tiny.assert_as_hf(result, fresh, tiny.tokens(60), 5)
    assert result.finish_reason == "length"
    with pytest.raises(ValueError, match="65 tokens, over the model's context length of 64"):
        engine.generate(tiny.tokens(65))


def test_the_callers_model_is_left_as_it_was(make_engine):
    model = tiny.model("longrope").train()
    before = (str(model), model.config.to_dict(), tiny.hf_logits(model, tiny.tokens(9)))
    engine = make_engine(model)
    engine.generate(tiny.tokens(600), 2)
    assert (str(model), model.config.to_dict()) == before[:2]
    assert torch.equal(tiny.hf_logits(model, tiny.tokens(9)), before[2])
    assert (model.training, model.config._attn_implementation) == (True, "eager")
    assert Inside(engine).module.lm_head.weight is model.lm_head.weight


def test_from_pretrained_reads_a_folder(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    tiny.TOKENIZER.save_pretrained(tmp_path)
    for engine in KVBoost.from_pretrained(tmp_path), CPUPagedEngine.from_pretrained(model_name=str(tmp_path)):
        with engine:
            tiny.assert_as_hf(engine.generate(tiny.tokens(9), 4), llama, tiny.tokens(9), 4)
    assert (engine.device.type, engine.backend) == ("cpu", "torch")
    with pytest.raises(ValueError, match="runs on the CPU"):
        CPUPagedEngine.from_pretrained(tmp_path, device="cuda")


def internlm2_weights(model):
    weights = {"model.tok_embeddings.weight": model.model.embed_tokens.weight, "output.weight": model.lm_head.weight}
    weights["model.norm.weight"] = model.model.norm.weight
    for number, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        mlp = layer.mlp
        q, k, v = (part.weight.split(16) for part in (attention.q_proj, attention.k_proj, attention.v_proj))
        renamed = {
            "attention.wqkv": torch.cat([q[0], q[1], k[0], v[0], q[2], q[3], k[1], v[1]]),
            "attention.wo": attention.o_proj.weight,
            "feed_forward.w1": mlp.gate_proj.weight,
            "feed_forward.w2": mlp.down_proj.weight,
            "feed_forward.w3": mlp.up_proj.weight,
            "attention_norm": layer.input_layernorm.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
        }
        weights |= {f"model.layers.{number}.{name}.weight": weight for name, weight in renamed.items()}
    return weights


@pytest.mark.parametrize(("kind", "form"), [("internlm2", "shards"), ("internlm2", "pickle"), ("internlm3", "shards")])
def test_internlm(kind, form, tmp_path):
    model = tiny.model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 5e4})
    weights = internlm2_weights(model) if kind == "internlm2" else model.state_dict()
    weights = {name: weight.detach().cpu() for name, weight in weights.items()}
    sizes = {
        name: value for name, value in model.config.to_dict().items() if name.endswith(("size", "heads", "layers"))
    }
    settings = {
        "model_type": kind,
        "bias": False,
        "rope_theta": 50000,
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    }
    (tmp_path / "config.json").write_text(json.dumps({**sizes, **settings, "torch_dtype": "float32"}))
    (tmp_path / "generation_config.json").write_text("{}")
    tiny.TOKENIZER.save_pretrained(tmp_path)
    if form == "pickle":
        torch.save(weights, tmp_path / "pytorch_model.bin")
    else:
        homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(weights)}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        for shard in set(homes.values()):
            save_file({name: weights[name] for name in weights if homes[name] == shard}, tmp_path / shard)
    with KVBoost.from_pretrained(tmp_path) as engine:
        prompt = tiny.tokens(40)
        results = [engine.generate(prompt, 8), *engine.generate_batch([prompt, prompt], 8)]
    for result in results:
        tiny.assert_as_hf(result, model, prompt, 8)
    assert [result.cached_tokens for result in results] == [0, 39, 39]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("kind", "reason"), [("gpt2", "learned position"), ("bloom", "ALiBi"), ("mpt", "ALiBi")])
def test_models_without_rope_are_refused_before_their_weights_are_read(kind, reason, strict, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{kind} models are not supported: .*RoPE.*{reason}"):
        KVBoost.from_pretrained(tmp_path, strict=strict)


def test_a_loaded_model_without_rope_is_refused():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_layer=1, n_embd=16, n_head=2))
    with pytest.raises(ValueError, match="RoPE"):
        KVBoost(model, tiny.TOKENIZER)


@pytest.mark.parametrize("kind", ["cohere", "gpt_neox"])
def test_an_unknown_rope_model_needs_strict_false(kind, make_engine, monkeypatch):
    monkeypatch.setattr("kvboost_triton.hf.support.SWEPT", frozenset())
    model = tiny.model(kind)
    with pytest.raises(ValueError, match="strict=False"):
        make_engine(model)
    with pytest.warns(UserWarning, match=f"{kind} is not a tested architecture"):
        engine = make_engine(model, strict=False)
    engine.warm(tiny.tokens(20))
    result = engine.generate(tiny.tokens(30), 6)
    tiny.assert_as_hf(result, model, tiny.tokens(30), 6)
    assert result.cached_tokens == 20


@pytest.mark.parametrize("kind", ["doge", "diffllama", "biogpt", "moshi", "mamba", "clip"])
def test_a_refusal_does_not_advise_strict_false_where_that_fails_too(kind, tmp_path):
    (AutoConfig.for_model(kind) if kind == "clip" else sweep.build(kind)).save_pretrained(tmp_path)
    tiny.TOKENIZER.save_pretrained(tmp_path)
    for strict in True, False:
        with pytest.raises(ValueError, match=f"{kind} models are not supported") as refusal:
            KVBoost.from_pretrained(tmp_path, strict=strict)
        assert "strict" not in str(refusal.value)


def test_strict_false_does_not_admit_a_model_with_attention_of_its_own(make_engine):
    model = tiny.model("cohere")

    class Idle(torch.nn.Module):
        def forward(self, hidden_states, **others):
            return hidden_states, None

    model.model.layers[1].self_attn = Idle()
    with pytest.raises(ValueError, match="attention interface"):
        make_engine(model, strict=False)


def test_the_dry_run_catches_a_model_that_mixes_tokens_outside_attention(make_engine):
    model = tiny.model("cohere")

    class Mixing(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    model.model.layers[0].mlp.act_fn = Mixing()
    with pytest.raises(ValueError, match="logits differ"):
        make_engine(model, strict=False)


def test_a_compiled_model_under_autocast(llama, make_engine):
    model = tiny.model("llama")
    model.forward = torch.compile(model.forward)
    with torch.autocast(tiny.DEVICE.type):
        engine = make_engine(model)
    tiny.assert_as_hf(engine.generate([1, 2, 3], 2), llama, [1, 2, 3], 2)
