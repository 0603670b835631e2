import numpy as np
import pytest
import torch

from kvboost_triton import KVBoost
from kvboost_triton.cli import main
from tests import tiny
from tests.reciter import reciter

gguf = pytest.importorskip("gguf")


@torch.no_grad()
def write(model, path, kind, skip=None, extra=lambda writer: None):
    """As llama.cpp's converter would. The model is left with the weights that the file stands for."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if (scaling := config.rope_parameters["rope_type"]) == "llama3":
        plain = tiny.model("llama").model.rotary_emb.inv_freq
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).cpu().numpy())
    elif scaling != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_name("tiny")
    writer.add_tokenizer_model("llama")
    tokens = ["<unk>", "<s>", "</s>", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3, 1] + [6] * 256)
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.state_dict().items():
        stored_as = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        packed = gguf.quantize(weight.cpu().numpy(), stored_as)
        weight.copy_(torch.from_numpy(gguf.dequantize(packed, stored_as).astype(np.float32)))
        if "q_proj" in key or "k_proj" in key:  # its RoPE turns neighbouring channels
            packed = packed.reshape(-1, 2, config.head_dim // 2, packed.shape[1]).swapaxes(1, 2).reshape(packed.shape)
        if key != skip:
            writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), packed, raw_dtype=stored_as)
    extra(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("kind", ["F32", "Q8_0", "Q4_0"])
def test_a_file_gives_its_weights_answer_and_reuses_text(kind, tmp_path):
    model, prompt = tiny.model("llama", eos_token_id=2), tiny.tokens(40)
    write(model, tmp_path / "tiny.gguf", gguf.GGMLQuantizationType[kind])
    with KVBoost.from_pretrained(tmp_path, gguf_file="tiny.gguf", dtype="float32", num_blocks=16) as engine:
        for cached in 0, 39:
            tiny.assert_as_hf(result := engine.generate(prompt, 4), model, prompt, 4)
            assert result.cached_tokens == cached
        assert engine.tokenizer.decode(engine.tokenizer.encode("é"), skip_special_tokens=True).strip() == "é"


def test_from_the_command_line_and_what_is_wrong_with_a_file(tmp_path, capsys):
    def run(*flags):
        return main(["generate", "text", "--max-new-tokens", "2", "--model", *map(str, flags)]), capsys.readouterr().err

    write(tiny.model("llama"), path := tmp_path / "tiny.gguf", gguf.GGMLQuantizationType.F32)
    assert run(path)[0] == run(tmp_path, "--gguf-file", path.name)[0] == 0
    assert "there is no file" in run(tmp_path, "--gguf-file", "other.gguf")[1]
    whole = path.read_bytes()
    for damaged in whole[: len(whole) // 2], whole[:100], b"junk":
        path.write_bytes(damaged)
        assert "tiny.gguf" in run(path)[1].splitlines()[-1]
    write(tiny.model("llama"), path, gguf.GGMLQuantizationType.F32, skip="model.norm.weight")
    assert "lacks the tensor model.norm.weight" in run(path)[1]


@pytest.mark.parametrize("kind", ["llama3", "linear", "yarn"])
def test_rope_scaling_is_applied_or_refused(kind, tmp_path):
    model, prompt = tiny.model(kind, eos_token_id=2), tiny.tokens(300)
    write(model, tmp_path / "tiny.gguf", gguf.GGMLQuantizationType.F32)
    if kind == "yarn":
        with pytest.raises(ValueError, match="yarn RoPE scaling"):
            KVBoost.from_pretrained(tmp_path / "tiny.gguf")
        return
    with KVBoost.from_pretrained(tmp_path / "tiny.gguf", dtype="float32", num_blocks=32) as engine:
        tiny.assert_as_hf(engine.generate(prompt, 4), model, prompt, 4)


def test_a_tensor_that_transformers_would_pass_over(tmp_path):
    def extra(writer):
        writer.add_tensor("blk.0.attn_gate.weight", np.ones(64, np.float32))

    write(tiny.model("llama"), tmp_path / "tiny.gguf", gguf.GGMLQuantizationType.F32, extra=extra)
    with pytest.raises(ValueError, match="hold 64 weights for which a llama model has no use"):
        KVBoost.from_pretrained(tmp_path / "tiny.gguf")


def test_a_chat_ends_at_the_files_end_of_turn(tmp_path):
    def extra(writer):
        writer.add_eot_token_id(9)
        writer.add_chat_template("{{ messages[0].content }}")

    write(reciter([8, 9, 10]), tmp_path / "tiny.gguf", gguf.GGMLQuantizationType.F32, extra=extra)
    with KVBoost.from_pretrained(tmp_path / "tiny.gguf", dtype="float32", num_blocks=8) as engine:
        assert engine.generate([{"role": "user", "content": "hi"}], 3).output_token_ids == [8, 9]
