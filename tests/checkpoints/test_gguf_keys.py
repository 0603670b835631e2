"""Each key of a GGUF file that changes the output is applied, or refused by name."""

import warnings

import numpy as np
import pytest
import torch
import transformers

from bench.sweep import enliven
from kvboost_triton import KVBoost
from kvboost_triton.checkpoints import gguf_config, gguf_settings
from kvboost_triton.checkpoints.gguf_keys import ModelKeys
from kvboost_triton.loading import pretrained
from kvboost_triton.options import EngineOptions
from tests.support import tiny
from tests.support.gguf_blocks import finish

gguf = pytest.importorskip("gguf")

PROMPT = tiny.tokens(40)
RMS = "attention.layer_norm_rms_epsilon"
LAYER_NORM = "attention.layer_norm_epsilon"
WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"
ARCHITECTURES = {"gemma3_text": "gemma3", "gemma4_text": "gemma4", "mistral": "llama", "qwen3_moe": "qwen3moe"}


def add_vocabulary(writer):
    """With merges, without which transformers 5.17 reads no tokenizer for Qwen, StableLM and others."""
    tokens = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "ab", "abb", *(f"<0x{byte:02X}>" for byte in range(252))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_merges(["a b", "ab b"])
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3] + [1] * 5 + [6] * 252)
    writer.add_unk_token_id(0)
    writer.add_pad_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def write(folder, architecture, keys, tensors=()):
    """Write a file with these keys, beside the sizes of a tiny model."""
    writer = gguf.GGUFWriter(folder / "tiny.gguf", architecture)
    sizes = {"block_count": 2, "context_length": 2048, "embedding_length": 64, "feed_forward_length": 96}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    for key, value in (sizes | keys).items():
        is_global = key.startswith(("general.", "tokenizer.", "prism."))
        writer.add_key_value(key if is_global else f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    add_vocabulary(writer)
    for name, values in dict(tensors).items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    finish(writer)
    return folder / "tiny.gguf"


def convert(folder, model, keys, tensors=()):
    """Write a model's weights as llama.cpp's converter does."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    weights = {key: weight.cpu() for key, weight in model.state_dict().items()}
    for key in [key for key in weights if key.endswith("experts.gate_up_proj")]:
        gate, up = weights.pop(key).chunk(2, 1)
        weights |= {key.replace("gate_up", "gate"): gate, key.replace("gate_up", "up"): up}
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    stored = {}
    for key, weight in weights.items():
        if architecture in ("gemma2", "gemma3", "nemotron") and key.endswith("norm.weight"):
            weight = weight + 1
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        suffixed = key if key.endswith((".weight", ".bias")) else f"{key}.weight"
        stored[names.get_name(suffixed, try_suffixes=[".weight", ".bias"])] = weight
    return write(folder, architecture, {"block_count": config.num_hidden_layers} | keys, stored | dict(tensors))


def assert_loads_as(path, model):
    with KVBoost.from_pretrained(path, dtype="float32", num_blocks=16) as engine:
        logits = torch.from_numpy(engine.generate(PROMPT, 1).first_token_logits)
    torch.testing.assert_close(logits, tiny.hf_logits(model, PROMPT), atol=2e-4, rtol=0)


def rope(theta, kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


_GEMMA = {"query_pre_attn_scalar": 256, "tie_word_embeddings": True}
_GEMMA_KEYS = {"attention.key_length": 16, WINDOW: 8}
_THETAS = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 20.0}}
_EXPERT_KEYS = {"attention.key_length": 16, "expert_count": 4, "expert_used_count": 2}
# A model's type, its settings, and the keys that say the same.
APPLIED = {
    "RoPE's base": ("starcoder2", rope(5e5), {"rope.freq_base": 5e5}),
    "a wider RoPE": (
        "stablelm",
        rope(50.0, partial_rotary_factor=0.5),
        {"rope.freq_base": 50.0, "rope.dimension_count": 8},
    ),
    "a window and a narrower RoPE": ("phi3", {}, {WINDOW: 24, "rope.dimension_count": 12}),
    "a Llama with a window": ("mistral", {}, {WINDOW: 8}),
    "a layer norm's epsilon": ("nemotron", {"norm_eps": 0.1}, {LAYER_NORM: 0.1, RMS: 1e-5}),
    "the size of a head": ("qwen3", {}, {"attention.key_length": 32}),
    "windows in Qwen": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
        {"attention.key_length": 32, WINDOW: 8, PATTERN: [False, True]},
    ),
    "soft caps": (
        "gemma2",
        _GEMMA | {"final_logit_softcapping": None, "attn_logit_softcapping": 0.1},
        _GEMMA_KEYS | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 0.0},
    ),
    "a pattern's period and the windows' RoPE": (
        "gemma3_text",
        _GEMMA | {"rope_parameters": _THETAS, "final_logit_softcapping": 2.0},
        _GEMMA_KEYS | {PATTERN: 2, "rope.freq_base": 500.0, "rope.freq_base_swa": 20.0, "final_logit_softcapping": 2.0},
    ),
    "a Gemma 3 with no window": (
        "gemma3_text",
        _GEMMA | {"layer_types": ["full_attention"] * 2},
        {"attention.key_length": 16},
    ),
    "experts' weights that are not normalised": ("qwen3_moe", {}, _EXPERT_KEYS | {"expert_weights_norm": False}),
    "YaRN's own settings": (
        "llama",
        rope(1e4, "yarn", factor=32.0, original_max_position_embeddings=64, beta_fast=2.0, attention_factor=0.5),
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 64}
        | {"rope.scaling.yarn_beta_fast": 2.0, "rope.scaling.yarn_attn_factor": 0.5},
    ),
}


@pytest.mark.parametrize("case", APPLIED)
def test_a_key_that_transformers_does_not_read_is_applied(case, tmp_path):
    kind, settings, keys = APPLIED[case]
    model = enliven(tiny.model(kind, **settings))
    assert_loads_as(convert(tmp_path, model, keys), model)


@pytest.mark.parametrize("original", [32, 64])  # so that the prompt gets the long factors, and the short ones
def test_longrope_is_applied(original, tmp_path):
    factors = {"short_factor": [1.0, 1.5] * 3, "long_factor": [4.0, 7.0] * 3}
    scaling = rope(1e4, "longrope", partial_rotary_factor=0.75, attention_factor=1.25, **factors)
    model = enliven(tiny.model("phi3", sliding_window=None, original_max_position_embeddings=original, **scaling))
    keys = {"rope.dimension_count": 12, "rope.scaling.original_context_length": original}
    tables = {f"rope_factors_{length}.weight": factors[f"{length}_factor"] for length in ("long", "short")}
    assert_loads_as(convert(tmp_path, model, keys | {"rope.scaling.attn_factor": 1.25}, tables), model)


_SLIDES = [True, False] * 3
GEMMA_4 = {"block_count": 6, "attention.key_length": 32, "attention.key_length_swa": 16, WINDOW: 8, PATTERN: _SLIDES}
GEMMA_4 |= {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 8, "final_logit_softcapping": 3.0}
GEMMA_4 |= {"rope.freq_base": 500.0, "rope.freq_base_swa": 20.0}
GEMMA_4 |= {"rope.dimension_count": 32, "rope.dimension_count_swa": 16}


def test_gemma_4_shares_its_kv_though_the_file_has_spare_projections(tmp_path):
    full = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    settings = {
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in _SLIDES],
        "sliding_window": 8,
        "head_dim": 16,
        "global_head_dim": 32,
        "final_logit_softcapping": 3.0,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": tiny.VOCABULARY,
        "rope_parameters": {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 20.0}},
    }
    model = enliven(tiny.model("gemma4_text", **settings))
    tensors = {"rope_freqs.weight": [1.0] * 8 + [1e30] * 8}
    for layer, size in (4, 16), (5, 32):
        tensors |= {f"blk.{layer}.attn_{name}.weight": np.ones((2 * size, 64)) for name in "kv"}
        tensors[f"blk.{layer}.attn_k_norm.weight"] = np.ones(size)
    assert_loads_as(convert(tmp_path, model, GEMMA_4, tensors), model)


@pytest.mark.parametrize(
    ("architecture", "keys", "key", "value"),
    [
        ("gemma4", GEMMA_4, "feed_forward_length", [96] * 3 + [192] * 3),
        ("gemma4", GEMMA_4, "attention.head_count_kv", [2, 1] * 3),
        ("gemma4", GEMMA_4, "expert_used_count", 2),
        ("gemma4", GEMMA_4, "rope.dimension_count_swa", 8),
        ("gemma4", GEMMA_4, PATTERN, [False, True] * 3),
        ("gemma3", _GEMMA_KEYS, "attn_logit_softcapping", 50.0),
        ("gemma2", _GEMMA_KEYS, "rope.freq_base_swa", 20.0),
        ("granite", {RMS: 1e-5}, "rope.scaling.finetuned", False),
        ("granite", {RMS: 1e-5}, "attention.head_count_kv", [2, 1]),
        ("granite", {RMS: 1e-5}, "feed_forward_length", [96]),
        ("qwen3", {}, WINDOW, 8),
        ("phi3", {WINDOW: 8}, PATTERN, 2),
        ("phi3", {}, "rope.dimension_count", 32),
        ("llama", {"attention.key_length": 16}, "rope.dimension_count", 8),
        ("llama", {}, "attention.causal", False),
        ("llama", {}, "attention.scale", 0.5),
        ("llama", {}, "attention.shared_kv_layers", 1),
        ("llama", {}, "final_logit_softcapping", 30.0),
        ("llama", {}, "hidden_activation", "gelu"),
        ("llama", {}, "logit_scale", 8.0),
        ("llama", {}, "rope.scaling.attn_factor", 1.5),
        ("llama", {}, "rope.scaling.type", "longrope"),
        ("qwen3moe", _EXPERT_KEYS, "expert_gating_func", 2),
        ("qwen3moe", _EXPERT_KEYS, "expert_weights_scale", 2.5),
        ("qwen3moe", _EXPERT_KEYS, "expert_group_count", 2),
        ("minimax-m2", _EXPERT_KEYS, "expert_weights_norm", False),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(architecture, keys, key, value, tmp_path):
    with pytest.raises(ValueError, match=rf"tiny\.gguf .* {architecture}\.{key} .*safetensors"):
        KVBoost.from_pretrained(write(tmp_path, architecture, keys | {key: value}), strict=False)


def test_rotated_weights_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"rotated, as prism\.hadamard\.version says"):
        KVBoost.from_pretrained(write(tmp_path, "llama", {"prism.hadamard.version": 1}))


def test_an_unknown_key_needs_strict_to_be_off(tmp_path):
    path = convert(tmp_path, tiny.model("llama"), {"attention.novelty": 3})
    with pytest.raises(ValueError, match=r"llama\.attention\.novelty = 3.*strict=False"):
        KVBoost.from_pretrained(path)
    with pytest.warns(UserWarning, match=r"llama\.attention\.novelty"):
        pretrained.outline(str(path), EngineOptions(strict=False))


def test_a_tensor_outside_the_layers_is_not_passed_over(tmp_path):
    path = convert(tmp_path, tiny.model("llama"), {}, {"token_embd_norm.weight": np.ones(64)})
    with pytest.raises(ValueError, match=r"holds token_embd_norm\.weight"):
        KVBoost.from_pretrained(path)


@pytest.mark.parametrize(
    ("kind", "settings", "keys"),
    [
        (
            "llama",
            {},
            {"attention.key_length": 16, "attention.value_length": 16, "rope.dimension_count": 16, "expert_count": 0}
            | {"expert_used_count": 0, "rope.scaling.type": "none", "pooling_type": 3, "vision.block_count": 27},
        ),
        ("phi3", {}, {WINDOW: 2048, "rope.dimension_count": 16, "rope.scaling.original_context_length": 2048}),
        ("stablelm", {}, {"use_parallel_residual": True, "rope.dimension_count": 4, "rope.freq_base": 1e4}),
        ("nemotron", {}, {LAYER_NORM: 1e-5, "rope.dimension_count": 8}),
        ("gemma2", _GEMMA, _GEMMA_KEYS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
        ("gemma3_text", _GEMMA, _GEMMA_KEYS | {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}),
    ],
)
def test_keys_that_ask_for_nothing_new_leave_the_config_as_transformers_reads_it(kind, settings, keys, tmp_path):
    """The config is part of the model's identity, so stored KV would be lost otherwise."""
    path = convert(tmp_path, tiny.model(kind, **settings), keys | {"general.sampling.top_k": 5})
    ours = pretrained.outline(str(path), EngineOptions()).config.to_dict()
    theirs = transformers.AutoConfig.from_pretrained(tmp_path, gguf_file=path.name).to_dict()
    assert ours == theirs | {"dtype": "bfloat16"}


def generation_config(folder, **sampling):
    keys = {f"general.sampling.{key}": value for key, value in sampling.items()}
    path = convert(folder, tiny.model("llama"), keys | {"tokenizer.ggml.suppress_tokens": [7, 9]})
    return pretrained.outline(str(path), EngineOptions()).generation_config


def test_the_files_sampling_settings_are_the_generation_config(tmp_path):
    off = {"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "xtc_threshold": 0.1, "penalty_last_n": -1}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the GGUF file")
        found = generation_config(tmp_path, temp=0.6, top_k=20, top_p=0.95, min_p=0.05, penalty_repeat=1.1, **off)
    wanted = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
    assert {name: getattr(found, name) for name in wanted} == wanted
    assert found.suppress_tokens == [7, 9]


def test_a_penalty_over_no_tokens_is_none(tmp_path):
    assert generation_config(tmp_path, penalty_repeat=1.1, penalty_last_n=0).repetition_penalty in (None, 1)


@pytest.mark.parametrize(
    ("key", "value"), [("mirostat", 2), ("xtc_probability", 0.5), ("penalty_last_n", 64), ("sequence", "top_p;top_k")]
)
def test_a_sampler_that_the_engine_lacks_is_named(key, value, tmp_path):
    with pytest.warns(UserWarning, match=rf"sets general\.sampling\.{key}, which"):
        generation_config(tmp_path, penalty_repeat=1.1, **{key: value})


@pytest.mark.parametrize("adds_bos", [False, True])
def test_an_engine_samples_and_tokenises_as_the_file_says(adds_bos, tmp_path):
    model = enliven(tiny.model("llama"))
    path = convert(tmp_path, model, {"general.sampling.top_k": 1, "tokenizer.ggml.add_bos_token": adds_bos})
    with KVBoost.from_pretrained(path, dtype="float32", num_blocks=16) as engine:
        assert engine.generate(PROMPT, 6, do_sample=True, seed=0).output_token_ids == tiny.hf_generate(model, PROMPT, 6)
        assert (engine.tokenizer.encode("a")[0] == engine.tokenizer.bos_token_id) == adds_bos


def test_the_list_of_recurrent_layers_counts_before_their_interval(tmp_path):
    keys = {"attention.key_length": 32, RMS: 1e-6, "full_attention_interval": 2, "rope.freq_base": 1e4}
    keys |= {"rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0], "ssm.conv_kernel": 4}
    keys |= {"ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 2, "ssm.inner_size": 32}
    keys |= {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [False, True, False]}
    path = write(tmp_path, "qwen35", keys)
    reader = gguf.GGUFReader(path)
    found = ModelKeys(reader)
    settings = gguf_settings.read(path, reader, found)
    config = gguf_config.complete(settings, gguf_config.build(settings, found), found)
    assert config.layer_types == ["full_attention", "linear_attention"]
