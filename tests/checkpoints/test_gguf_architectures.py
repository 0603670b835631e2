"""Each architecture's GGUF file, from llama.cpp's converter or in another published layout, answers as its model."""

import numpy as np
import pytest
import torch
import transformers

from bench.inside import Inside
from bench.sweep import enliven
from kvboost_triton import KVBoost
from kvboost_triton.layers.quantised_linear import PackedWeights
from kvboost_triton.loading import pretrained
from kvboost_triton.options import EngineOptions
from tests.support import families, llama_cpp, tiny
from tests.support.gguf_blocks import random_blocks

PROMPT = tiny.tokens(40)


def rope(kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


_YARN = {"factor": 32.0, "original_max_position_embeddings": 64}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 3}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_QWEN_3_5 = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,  # three for each key head, so that the converter's order is not its own inverse
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    **rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
_GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
}
_SMALL_GEMMA_4 = _GEMMA_4 | {
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
}
_LARGE_GEMMA_4 = _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GRANITE = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    **rope(),
}
_GRANITE_4 = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0}
_GRANITE_4 |= {"num_experts_per_tok": 0, "shared_intermediate_size": 96, "mamba_n_heads": 2, "mamba_d_head": 64}
# A model's type and its settings.
MODELS = {
    "Qwen3.5": ("qwen3_5_text", _QWEN_3_5 | {"tie_word_embeddings": True}),
    "Qwen3.5 MoE": ("qwen3_5_moe_text", _QWEN_3_5 | _QWEN_EXPERTS),
    "Gemma 4 E2B": ("gemma4_text", _SMALL_GEMMA_4 | {"use_double_wide_mlp": True}),
    "Gemma 4 E4B": ("gemma4_text", _SMALL_GEMMA_4),
    "Gemma 4 12B": ("gemma4_unified_text", _LARGE_GEMMA_4),
    "Gemma 4 31B": ("gemma4_text", _LARGE_GEMMA_4 | {"hidden_size_per_layer_input": 0}),
    "Gemma 4 26B-A4B": ("gemma4_text", _LARGE_GEMMA_4 | _GEMMA_4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gpt-oss": (
        "gpt_oss",
        _LOCAL_EXPERTS | rope("yarn", truncate=False, **_YARN) | {"head_dim": 32, "sliding_window": 8},
    ),
    "Mixtral": ("mixtral", _LOCAL_EXPERTS | rope()),
    "Qwen2-MoE": ("qwen2_moe", _QWEN_EXPERTS | rope()),
    "Granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "Granite 4 without Mamba": ("granitemoehybrid", _GRANITE | _GRANITE_4),
    "GraniteMoE": ("granitemoe", _GRANITE | _LOCAL_EXPERTS),
    "Granite Code, a Llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "Qwen3 with YaRN": ("qwen3", rope("yarn", **_YARN)),
    "Llama with YaRN": ("llama", rope("yarn", beta_fast=4.0, beta_slow=0.5, attention_factor=0.8, **_YARN)),
    "Qwen3.5 with YaRN": (
        "qwen3_5_text",
        _QWEN_3_5 | rope("yarn", partial_rotary_factor=0.5, mrope_section=[2, 1, 1], **_YARN),
    ),
}
# Where a published config.json differs from the one that transformers saves.
_PUBLISHED = {
    "gemma4_unified_text": {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "moe_intermediate_size": None},
    "granitemoehybrid": {"layer_types": _GRANITE_4["layer_types"]},
}


def build(name, kind, expert_kind=None):
    model_type, settings = MODELS[name]
    model = enliven(tiny.model(model_type, **settings)).to(tiny.DEVICE)
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer, "layer_scalar"):
            layer.layer_scalar.fill_(0.7 + number / 10)
    return llama_cpp.round_weights(model, kind, expert_kind)


def convert(model, folder, **options):
    return llama_cpp.convert(model, folder, _PUBLISHED.get(model.config.model_type), **options)


def assert_answers_as(path, model):
    """Return the names of the modules that hold packed weights."""
    with KVBoost.from_pretrained(path, dtype="float32", num_blocks=16) as engine:
        families.assert_as_hf(engine.generate(PROMPT, 3), model, PROMPT)
        return {name for name, module in Inside(engine).module.named_modules() if isinstance(module, PackedWeights)}


def assert_stays_packed(folder, keys, tensors, model):
    path = llama_cpp.write(folder / "quantised.gguf", keys, tensors, "Q4_0")
    packed = assert_answers_as(path, model)
    matrices = {
        name.removesuffix(".weight")
        for name, weight in model.named_parameters()
        if "proj" in name and llama_cpp.is_quantised("weight", weight) and "router" not in name and "bias" not in name
    }
    assert matrices
    assert matrices <= packed


@pytest.mark.parametrize(
    "name", families.matrix(MODELS, kept={"Qwen3.5 MoE", "Gemma 4 E2B", "gpt-oss", "Llama with YaRN"})
)
def test_a_converted_file_answers_as_its_model_in_floats_and_quantised(name, tmp_path):
    model = build(name, "Q4_0")
    path = convert(model, tmp_path)
    assert assert_answers_as(path, model) == set()
    assert_stays_packed(tmp_path, *llama_cpp.contents(path), model)


def with_prefix(keys, more):
    return keys | {f"{keys['general.architecture']}.{key}": value for key, value in more.items()}


def last_layer_as(tensors, prefix):
    return {name.replace("blk.1.", prefix): values for name, values in tensors.items() if name.startswith("blk.1.")}


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5 MoE"])
def test_qwen_3_5_with_joined_matrices_and_a_layer_for_drafts(name, tmp_path):
    model = build(name, "Q4_0")
    keys, tensors = llama_cpp.contents(convert(model, tmp_path, fuse_gate_up_exps=True))
    assert ("blk.0.ffn_gate_up_exps.weight" in tensors) == ("MoE" in name)
    for joined, parts in ("attn_qkv_gate", ("attn_qkv", "attn_gate")), ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")):
        if f"blk.0.{joined}.weight" not in tensors:  # the converter's copy may be older than this layout
            tensors[f"blk.0.{joined}.weight"] = np.concatenate([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    tensors |= last_layer_as(tensors, "blk.2.") | {"blk.2.nextn.eh_proj.weight": np.ones((64, 128), np.float32)}
    assert_stays_packed(tmp_path, with_prefix(keys, {"block_count": 3, "nextn_predict_layers": 1}), tensors, model)


_TOWER = {"v.blk.0.attn_q.weight": np.ones((32, 32), np.float32), "mm.0.weight": np.ones((64, 32), np.float32)}


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5 MoE"])
def test_qwen_3_5_as_ollama_lays_it_out(name, tmp_path):
    model = build(name, "Q4_0")
    keys, tensors = llama_cpp.contents(convert(model, tmp_path))
    tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
    tensors |= _TOWER | last_layer_as(tensors, "mtp.layers.0.") | {"mtp.fc.weight": np.ones((64, 128), np.float32)}
    del keys[f"{keys['general.architecture']}.full_attention_interval"]
    ollama = {key: [2, 1, 1] for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")}
    ollama |= {"attention.head_count_kv": [0, 2], "ssm.v_head_reordered": True, "rope.mrope_interleaved": True}
    ollama |= {"vision.block_count": 1, "image_token_id": 259, "vision_start_token_id": 257, "vision_end_token_id": 258}
    if "MoE" in name:
        ollama |= {"feed_forward_length": 0, "norm_top_k_prob": True}
    keys = with_prefix(keys, ollama)
    assert_stays_packed(tmp_path, keys, tensors, model)

    path = llama_cpp.write(tmp_path / "grouped.gguf", with_prefix(keys, {"ssm.v_head_reordered": False}), tensors)
    with pytest.raises(ValueError, match=r"grouped\.gguf .*ssm\.v_head_reordered = False"):
        KVBoost.from_pretrained(path)


def test_gemma_4_as_ollama_lays_it_out(tmp_path):
    model = build("Gemma 4 26B-A4B", "Q4_0")
    keys, tensors = llama_cpp.contents(convert(model, tmp_path))
    tensors = {name.replace("down_exps.scale", "gate_inp.per_expert_scale"): one for name, one in tensors.items()}
    assert_stays_packed(tmp_path, with_prefix(keys, {"vision.block_count": 1}), tensors | _TOWER, model)


def test_mixtral_with_a_tensor_for_each_expert(tmp_path):
    model = build("Mixtral", "Q4_0")
    keys, tensors = llama_cpp.contents(convert(model, tmp_path))
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{expert}"): matrix for expert, matrix in enumerate(tensors.pop(name))}
    assert_stays_packed(tmp_path, keys, tensors, model)

    del tensors["blk.1.ffn_up.2.weight"]
    with pytest.raises(ValueError, match=r"partial\.gguf lacks a part of the tensor model\.layers\.1\..*gate_up_proj"):
        KVBoost.from_pretrained(llama_cpp.write(tmp_path / "partial.gguf", keys, tensors))


def gpt_oss_tensors(model):
    """Return the tensors that the converter writes, for machines that do not have it."""
    names = llama_cpp.gguf.get_tensor_name_map(llama_cpp.gguf.MODEL_ARCH.GPT_OSS, model.config.num_hidden_layers)
    weights = {}
    for key, weight in model.state_dict().items():
        if ".experts." not in key:
            weights[key.replace("sinks", "sinks.weight")] = weight
            continue
        key, weight = (key.replace("_bias", ".bias"), weight) if weight.ndim == 2 else (f"{key}.weight", weight.mT)
        if "gate_up" in key:
            weights |= {key.replace("gate_up", "gate"): weight[:, ::2], key.replace("gate_up", "up"): weight[:, 1::2]}
        else:
            weights[key] = weight
    return {names.get_name(key, try_suffixes=[".weight", ".bias"]): one.cpu().numpy() for key, one in weights.items()}


@pytest.mark.gpu_path
@pytest.mark.parametrize("expert_kind", ["MXFP4", "Q4_0"])
@torch.no_grad()
def test_gpt_oss_with_quantised_experts(expert_kind, tmp_path):
    model = build("gpt-oss", "Q8_0", expert_kind)
    keys = {"block_count": 2, "context_length": 2048, "embedding_length": 64, "feed_forward_length": 96}
    keys |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 32}
    keys |= {"attention.sliding_window": 8, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"expert_count": 4, "expert_used_count": 3, "rope.freq_base": 500.0}
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 64}
    keys = with_prefix({"general.architecture": "gpt-oss"}, keys)
    path = llama_cpp.write(tmp_path / "tiny.gguf", keys, gpt_oss_tensors(model), "Q8_0", expert_kind)
    stacks = {f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert stacks <= assert_answers_as(path, model)


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5 MoE"])
def test_qwen_3_5_has_the_config_that_transformers_reads(name, tmp_path):
    """The config is part of the model's identity, so stored KV would be lost otherwise."""
    if "MoE" in name and transformers.__version__.startswith("5.17."):
        pytest.skip("transformers 5.17 does not read a qwen35moe file")
    path = convert(build(name, "Q8_0"), tmp_path)
    ours = pretrained.outline(str(path), EngineOptions()).config.to_dict()
    theirs = transformers.AutoConfig.from_pretrained(tmp_path, gguf_file=path.name).to_dict()
    assert ours == theirs | {"dtype": "bfloat16"}


def test_gpt_oss_ends_a_turn_at_a_tool_call(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "SPECIAL_TOKENS", ["<|call|>", "<|return|>"])
    path = convert(build("gpt-oss", "Q8_0"), tmp_path)
    assert pretrained.outline(str(path), EngineOptions()).generation_config.eos_token_id == [1, 0]


def test_every_end_of_text_that_ollama_lists_counts(tmp_path):
    keys, tensors = llama_cpp.contents(convert(build("Qwen3.5", "Q8_0"), tmp_path))
    path = llama_cpp.write(tmp_path / "ollama.gguf", keys | {"tokenizer.ggml.eos_token_ids": [7, 1]}, tensors)
    assert pretrained.outline(str(path), EngineOptions()).generation_config.eos_token_id == [1, 7]


def test_an_unknown_architecture_is_named(tmp_path):
    path = llama_cpp.write(tmp_path / "tiny.gguf", {"general.architecture": "novel"}, {})
    with pytest.raises(ValueError, match=r"tiny\.gguf .*architecture novel.*safetensors"):
        KVBoost.from_pretrained(path)


def test_a_missing_key_is_named(tmp_path):
    path = llama_cpp.write(tmp_path / "tiny.gguf", {"general.architecture": "granite", "granite.block_count": 2}, {})
    with pytest.raises(ValueError, match=r"tiny\.gguf .*lacks the key granite\.embedding_length; convert"):
        KVBoost.from_pretrained(path)


def test_gemma_4_ends_a_turn_at_a_tool_call(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp, "SPECIAL_TOKENS", ["<|tool_response>", "<eos>"])
    model = pretrained.outline(str(convert(build("Gemma 4 E2B", "Q8_0"), tmp_path)), EngineOptions())
    assert {0, 1} <= set(model.generation_config.eos_token_id)  # transformers may add the published model's ids
    assert 0 not in np.ravel(model.config.eos_token_id)  # the config is part of the model's identity


@pytest.mark.parametrize("name", ["gpt-oss", "Gemma 4 E2B"])
def test_transformers_has_no_warning_about_the_config(name, tmp_path, caplog, monkeypatch):
    path = convert(build(name, "Q8_0"), tmp_path)
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    caplog.clear()
    pretrained.outline(str(path), EngineOptions())
    assert "Unrecognized keys" not in caplog.text
    assert "Forcing last layer" not in caplog.text


def write_nvfp4(path, keys, tensors, extra_scale_values=0):
    """Write the MLPs and experts as random NVFP4 blocks with the converter's scales. Return the tensors as floats."""
    gguf = llama_cpp.gguf
    nvfp4 = gguf.GGMLQuantizationType.NVFP4
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    llama_cpp.add_vocabulary(writer)
    floats = dict(tensors)
    stored = dict(tensors)
    for name, values in tensors.items():
        if ".ffn_" in name and llama_cpp.is_quantised(name, values) and values.shape[-1] % 64 == 0:
            blocks = random_blocks("NVFP4", *values.shape).reshape(*values.shape[:-1], -1)
            unscaled = gguf.dequantize(blocks, nvfp4)
            scales = np.linspace(0.05, 0.1, len(values) if values.ndim == 3 else 1, dtype=np.float32) / unscaled.std()
            floats[name] = unscaled * scales.reshape(-1, *[1] * (values.ndim - 1))
            scale_name = name.replace(".weight", ".scale")
            scales = scales * tensors.get(scale_name, 1)  # Gemma 4's scale for each expert has the same name
            stored[scale_name] = np.pad(scales, (0, extra_scale_values))
            stored[name.replace(".weight", ".input_scale")] = 7 * scales
            del stored[name]
            writer.add_tensor(name, blocks, raw_dtype=nvfp4)
    for name, values in stored.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return floats


@pytest.mark.parametrize("name", ["Granite", "Gemma 4 26B-A4B"])
def test_nvfp4_with_a_scale_for_each_matrix_and_expert(name, tmp_path):
    model_type, settings = MODELS[name]
    sizes = {"intermediate_size": 64} | ({"moe_intermediate_size": 64} if "num_experts" in settings else {})
    keys, tensors = llama_cpp.contents(convert(enliven(tiny.model(model_type, **settings | sizes)), tmp_path))
    llama_cpp.write(tmp_path / "floats.gguf", keys, write_nvfp4(tmp_path / "nvfp4.gguf", keys, tensors))
    logits = []
    for file in "floats.gguf", "nvfp4.gguf":
        with KVBoost.from_pretrained(tmp_path / file, dtype="float32", num_blocks=16) as engine:
            logits.append(engine.generate(PROMPT, 1).first_token_logits)
            statuses = Inside(engine).statuses
    assert statuses["quantised weights"].state == "packed as fp4"
    np.testing.assert_allclose(*logits, atol=1e-4)

    write_nvfp4(tmp_path / "damaged.gguf", keys, tensors, extra_scale_values=1)
    with pytest.raises(ValueError, match=r"damaged\.gguf .*\.scale has \d values, where .* needs"):
        KVBoost.from_pretrained(tmp_path / "damaged.gguf")
