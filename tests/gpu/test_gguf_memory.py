"""A GGUF file of Qwen3.8-27B's shape and usual mix of block types, on a 24 GiB GPU. Only the allocations are real."""

import itertools
import math
import os
from collections import Counter

import numpy as np
import pytest

from bench import models
from bench.inside import Inside
from kvboost_triton import KVBoost
from kvboost_triton.checkpoints.reader import Checkpoint

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.simulator

HIDDEN = 5120
INNER = 17408
VOCABULARY = 248320
LAYERS = 64
KEYS = {
    "block_count": LAYERS,
    "context_length": 262144,
    "embedding_length": HIDDEN,
    "feed_forward_length": INNER,
    "vocab_size": VOCABULARY,
    "attention.head_count": 24,
    "attention.head_count_kv": 4,
    "attention.key_length": 256,
    "rope.dimension_count": 64,
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
}
ATTENTION = {
    "attn_q.weight": ("Q4_K", 12288, HIDDEN),
    "attn_k.weight": ("Q6_K", 1024, HIDDEN),
    "attn_v.weight": ("Q8_0", 1024, HIDDEN),
    "attn_output.weight": ("Q5_K", HIDDEN, 6144),
    "attn_q_norm.weight": ("F32", 256),
    "attn_k_norm.weight": ("F32", 256),
}
DELTA_NET = {
    "attn_qkv.weight": ("Q5_K", 10240, HIDDEN),
    "attn_gate.weight": ("Q5_K", 6144, HIDDEN),
    "ssm_out.weight": ("Q5_K", HIDDEN, 6144),
    "ssm_alpha.weight": ("Q8_0", 48, HIDDEN),
    "ssm_beta.weight": ("Q8_0", 48, HIDDEN),
    "ssm_conv1d.weight": ("F32", 10240, 4),
    "ssm_norm.weight": ("F32", 128),
    "ssm_a": ("F32", 48),
    "ssm_dt.bias": ("F32", 48),
}
MLP_TYPES = Counter(IQ4_XS=101, IQ4_NL=7, Q3_K=5, IQ3_S=6, Q4_K=18, Q5_K=55)


def tensors():
    """Return each tensor's type and shape."""
    found = {
        "token_embd.weight": ("Q4_K", VOCABULARY, HIDDEN),
        "output.weight": ("Q6_K", VOCABULARY, HIDDEN),
        "output_norm.weight": ("F32", HIDDEN),
    }
    mlp_types = MLP_TYPES.elements()
    for number in range(LAYERS):
        layer = {
            **(ATTENTION if number % 4 == 3 else DELTA_NET),
            "attn_norm.weight": ("F32", HIDDEN),
            "post_attention_norm.weight": ("F32", HIDDEN),
            "ffn_gate.weight": (next(mlp_types), INNER, HIDDEN),
            "ffn_up.weight": (next(mlp_types), INNER, HIDDEN),
            "ffn_down.weight": (next(mlp_types), HIDDEN, INNER),
        }
        found |= {f"blk.{number}.{name}": form for name, form in layer.items()}
    return found


def write_zeros(path):
    """Write a sparse file, which takes no room. Returns the bytes of each block type."""
    writer = gguf.GGUFWriter(path, "qwen35")
    for key, size in KEYS.items():
        writer.add_uint32(f"qwen35.{key}", size)
    tokenizer = models.word_tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_token_list([*tokens, *map(str, range(len(tokens), VOCABULARY))])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    sizes = Counter()
    for name, (kind, *shape) in tensors().items():
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        size *= math.prod(shape) // weights
        writer.add_tensor_info(name, shape, np.float32, size, gguf.GGMLQuantizationType[kind])
        sizes[kind] += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + sizes.total() + writer.data_alignment)
    return sizes


@pytest.mark.filterwarnings("ignore:invalid value")  # a dry run's copies hold no data
def test_every_layer_is_resident_on_24_gib(gpu_of, tmp_path, monkeypatch):
    sizes = write_zeros(path := tmp_path / "qwen.gguf")
    assert sizes.total() == pytest.approx(16.5e9, rel=0.01)
    assert (sizes["IQ4_XS"] + sizes["IQ4_NL"]) / sizes.total() == pytest.approx(0.31, abs=0.01)

    slices = Checkpoint._slices  # each further slice of a tensor would repeat the first one's steps
    monkeypatch.setattr(Checkpoint, "_slices", lambda *arguments: itertools.islice(slices(*arguments), 1))
    gpu_of(24)
    with KVBoost.from_pretrained(path, tokenizer=models.word_tokenizer()) as engine:
        inside = Inside(engine)
        weights = list(inside.module.state_dict().values())
        assert all(weight.is_cuda for weight in weights)
        assert sum(weight.nbytes for weight in weights) == pytest.approx(18.7e9, rel=0.005)
        assert (inside.statuses["resident layers"].state, inside.statuses["CUDA graphs"].state) == ("64 of 64", "on")
        assert inside.statuses["quantised weights"].cause == ""
        assert engine.generate(list(range(3000)), 2, ignore_eos=True).generated_tokens == 2
