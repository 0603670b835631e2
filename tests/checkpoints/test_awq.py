"""4-bit checkpoints, packed by autoawq or compressed-tensors themselves."""

import copy
import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from bench.inside import Inside
from kvboost_triton import KVBoost, StreamingConfig
from tests.support import families, tiny
from tests.support.awq_checkpoints import SIZES, quantise, save

PROMPT = tiny.tokens(40)


def assert_loads_as(folder, model, **options):
    with KVBoost.from_pretrained(folder, dtype="float32", num_blocks=16, **options) as engine:
        for cached in 0, 39:
            result = engine.generate(PROMPT, 3)
            tiny.assert_as_hf(result, model, PROMPT, 3)
            assert result.cached_tokens == cached


@pytest.mark.parametrize(
    ("kind", "version", "group"),
    [
        *(("qwen2", version, group) for version in ("gemm", "gemv") for group in (32, 64, 128, -1)),
        *(
            pytest.param(kind, "GEMM", 64, marks=families.marks_of(kind))
            for kind in ("llama", "gemma2", "gemma3_text", "phi", "phi3")
        ),
    ],
)
def test_layouts_and_groups(kind, version, group, awq, tmp_path):
    model = tiny.model(kind, **SIZES)
    for name, bias in model.named_parameters():
        if name.endswith("proj.bias"):
            torch.nn.init.normal_(bias)
    assert_loads_as(save(tmp_path, model, *quantise(awq, model, version, group)), model)


@pytest.mark.parametrize("streaming", [None, StreamingConfig(keep_first_k=2, keep_last_k=1)])
def test_twelve_layers_in_shards_with_unquantised_modules(streaming, awq, tmp_path):
    model = tiny.model("llama", num_hidden_layers=12, **{**SIZES, "initializer_range": 0.05})
    tensors, settings = quantise(awq, model, skip=("o_proj", "layers.10.mlp.up_proj"))
    assert_loads_as(save(tmp_path, model, tensors, settings, shards=3), model, streaming_config=streaming)


@pytest.mark.parametrize("held", ["embedding", "head", "both", "both, different"])
def test_tied_weights(held, awq, tmp_path):
    model = tiny.model("llama", tie_word_embeddings=held != "both, different", **SIZES)
    tensors, settings = quantise(awq, model)
    tensors.pop({"embedding": "lm_head.weight", "head": "model.embed_tokens.weight"}.get(held), None)
    model.config.tie_word_embeddings = True
    assert_loads_as(save(tmp_path, model, tensors, settings), model)
    with KVBoost.from_pretrained(tmp_path, num_blocks=4) as engine:
        module = Inside(engine).module
        assert (module.lm_head.weight is module.model.embed_tokens.weight) == (held != "both, different")


@tiny.needs_kernels
def test_in_fp16_on_the_kernels_against_autoawqs_own_layers(awq, tmp_path, monkeypatch):
    model = tiny.model("qwen2", **SIZES)
    tensors, settings = quantise(awq, model, group=128)
    monkeypatch.setattr(awq.gemm, "TRITON_AVAILABLE", False)
    theirs = copy.deepcopy(model).cpu()
    for weight in theirs.parameters():
        weight.data = weight.data.half()
    for name, linear in list(theirs.named_modules()):
        if f"{name}.qweight" in tensors:
            theirs.set_submodule(name, awq.gemm.WQLinear_GEMM.from_linear(linear, 4, 128, init_only=True))
    theirs.load_state_dict(tensors)
    with KVBoost.from_pretrained(
        save(tmp_path, model, tensors, settings), dtype="fp16", backend="triton", num_blocks=8
    ) as engine:
        ours = torch.from_numpy(engine.generate(PROMPT, 2).first_token_logits)
    with warnings.catch_warnings(action="ignore"):
        rounding = (tiny.hf_logits(theirs, PROMPT) - tiny.hf_logits(model, PROMPT)).abs().max()
    assert (ours - tiny.hf_logits(model, PROMPT)).abs().max() < 2 * rounding < 0.05


@pytest.mark.parametrize(("symmetric", "group"), [(True, 32), (False, 64), (False, None)])
@pytest.mark.filterwarnings("ignore")
def test_compressed_tensors(symmetric, group, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    model = tiny.model("qwen2", **SIZES).cpu()
    generator = torch.Generator().manual_seed(0)
    tensors = dict(model.state_dict())
    for name, linear in model.model.named_modules(prefix="model"):
        if isinstance(linear, torch.nn.Linear):
            size = linear.out_features, linear.in_features // (group or linear.in_features)
            codes = torch.randint(-8, 8, tensors.pop(f"{name}.weight").shape, dtype=torch.int8, generator=generator)
            tensors[f"{name}.weight_packed"] = pack_to_int32(codes, 4)
            tensors[f"{name}.weight_scale"] = 0.01 + torch.rand(size, generator=generator) / 100
            tensors[f"{name}.weight_shape"] = torch.tensor(codes.shape)
            if not symmetric:
                zeros = torch.randint(-3, 3, size, dtype=torch.int8, generator=generator)
                tensors[f"{name}.weight_zero_point"] = pack_to_int32(zeros, 4, packed_dim=0)
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "group_size": group}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {
            "all": {"targets": ["Linear"], "weights": {**weights, "strategy": "group" if group else "channel"}}
        },
    }
    save(tmp_path, model, tensors, settings)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    assert_loads_as(tmp_path, theirs)


_PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
_ROTATION = {"algorithm": "hadamard", "block_size": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {"quant_method": "awq", "bits": 8}, "8-bit weights"),
        ("llama", {"quant_method": "awq", "version": "GEMV_FAST"}, "gemv_fast"),
        ("llama", {"quant_method": "awq", "version": "marlin"}, "marlin"),
        ("llama", {"quant_method": "gptq", "bits": 3}, "3-bit weights"),
        ("llama", {"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ("llama", {"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ("llama", {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ("mixtral", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("llama", {**_PACKED, "format": "marlin-24"}, "marlin-24"),
        ("llama", {**_PACKED, "config_groups": {"a": {"weights": {"num_bits": 2}}}}, "2-bit weights"),
        ("llama", {**_PACKED, "config_groups": {"a": {}}, "transform_config": {"a": 1}}, "transform_config"),
        ("llama", {"quant_method": "auto-round", "rotation_config": _ROTATION}, r"rotated weights \(rotation_config"),
        ("llama", {"quant_method": "auto-round", "spinquant_config": {"r4": True}}, "rotated .*spinquant_config"),
        ("llama", {"quant_method": "auto-round", "extra_config": {"a": {"rotation_config": _ROTATION}}}, "rotated"),
        ("llama", {"quant_method": "auto-round", "extra_config": {"a": {"data_type": "mx_int"}}}, "mx_int .* in a"),
        ("llama", {"quant_method": "awq", "rotation_config": _ROTATION}, "rotated"),
        ("llama", {"quant_method": "awq", "checkpoint_format": "gemv_fast"}, "gemv_fast"),
        ("llama", {"quant_method": "gptq", "meta": {"rotation": "hadamard"}}, "rotated"),
        ("llama", {"quant_method": "gptq", "adapter": {"name": "lora", "rank": 32}}, "adapter"),
        ("llama", {"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("llama", {"quant_method": "fp8", "rotation_config": _ROTATION}, "rotated"),
        ("llama", {"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics 'inverse'"),
        ("llama", {"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ("llama", {"quant_method": "mxfp4", "rotation_config": _ROTATION}, "rotated"),
        ("llama", {"quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        ("llama", {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_AWQ"}}}, "_AWQ"),
        ("llama", {**_PACKED, "config_groups": {"a": {}}, "rotation_config": _ROTATION}, "rotated"),
        ("llama", {**_PACKED, "config_groups": {"a": {}}, "moe_sparsity_config": {"method": "prune"}}, "pruned"),
        ("llama", {**_PACKED, "config_groups": {"a": {"weights": {"num_bits": 4, "type": "codebook"}}}}, "codebook"),
        ("llama", {**_PACKED, "config_groups": {"W4A16": ["Linear"]}}, "preset"),
    ],
)
def test_anything_else_is_refused_by_name_from_the_config(kind, settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "quantization_config": settings}))
    with pytest.raises(ValueError, match=cause):
        KVBoost.from_pretrained(tmp_path)


@pytest.fixture
def sharded(awq, tmp_path):
    model = tiny.model("llama", **SIZES)
    return save(tmp_path, model, *quantise(awq, model), shards=2)


@pytest.mark.parametrize("keep", [3, 500, -1])
def test_a_truncated_shard_is_named(keep, sharded):
    shard = sharded / "model-1-of-2.safetensors"
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(OSError, match=f"{shard.name} is truncated"):
        KVBoost.from_pretrained(sharded)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda key, tensor: {}, "lacks the tensor"),
        (lambda key, tensor: {key: tensor.view(torch.int16)}, "is I16"),
        (lambda key, tensor: {key: tensor, key.replace("qweight", "g_idx"): tensor.clone()}, "g_idx, for which"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(change, cause, sharded):
    key = "model.layers.1.mlp.up_proj.qweight"
    for shard in sharded.glob("*.safetensors"):
        if key in (tensors := {name: tensor.clone() for name, tensor in load_file(shard).items()}):
            changed = change(key, tensors.pop(key))
            save_file(tensors | changed, shard)
    with pytest.raises(ValueError, match=cause):
        KVBoost.from_pretrained(sharded)


@pytest.mark.parametrize(("version", "cause"), [("gemv", "4-bit gemv has"), (None, "config.json has to say so")])
def test_a_config_that_lies(version, cause, sharded):
    config = json.loads((sharded / "config.json").read_text())
    config["quantization_config"]["version"] = version
    if version is None:
        del config["quantization_config"]
    (sharded / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        KVBoost.from_pretrained(sharded)


@pytest.mark.parametrize(("real", "claimed"), [(32, 128), (32, None), (128, 64)])
def test_gemv_with_the_wrong_group_size(real, claimed, awq, tmp_path):
    model = tiny.model("llama", **SIZES)
    tensors, settings = quantise(awq, model, "gemv", real)
    del settings["group_size"]
    with pytest.raises(ValueError, match="group_size in config"):
        KVBoost.from_pretrained(save(tmp_path, model, tensors, settings | ({"group_size": claimed} if claimed else {})))
