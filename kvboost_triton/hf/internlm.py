"""Reads InternLM checkpoints as the Llama models that they are.

Their own modelling code comes with the checkpoint and does not use transformers' attention interface.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from kvboost_triton.hf.files import check_tensors

MODEL_TYPES = ("internlm2", "internlm3")
_SHARED_SETTINGS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
    "tie_word_embeddings",
]
_LLAMA_NAMES = {
    "model.tok_embeddings.": "model.embed_tokens.",
    ".attention.wo.": ".self_attn.o_proj.",
    ".feed_forward.w1.": ".mlp.gate_proj.",
    ".feed_forward.w2.": ".mlp.down_proj.",
    ".feed_forward.w3.": ".mlp.up_proj.",
    ".attention_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
}


def llama_config(settings: Mapping[str, Any]) -> LlamaConfig:
    rope = dict(settings.get("rope_parameters") or settings.get("rope_scaling") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", float(settings.get("rope_theta", 10000)))
    bias = settings.get("bias", settings["model_type"] == "internlm2")
    if settings["model_type"] == "internlm2":
        biases = {"attention_bias": bias, "mlp_bias": False}
    else:
        biases = {
            "attention_bias": bool(bias or settings.get("qkv_bias") or settings.get("attention_bias")),
            "mlp_bias": bool(bias or settings.get("mlp_bias")),
        }
    shared = {name: settings[name] for name in _SHARED_SETTINGS if settings.get(name) is not None}
    return LlamaConfig(
        **shared, **biases, rope_parameters=rope, dtype=settings.get("dtype") or settings.get("torch_dtype")
    )


def llama_name(name: str) -> str:
    for internlm_part, llama_part in _LLAMA_NAMES.items():
        name = name.replace(internlm_part, llama_part)
    return name.replace("output.", "lm_head.") if name.startswith("output.") else name


def split_attention(name: str, config: LlamaConfig) -> Iterator[tuple[str, int, slice]]:
    """Yield the Llama name of each part of `wqkv`, its first row there, and its rows in that projection.

    `wqkv` holds each KV head's queries, key and value in turn.
    """
    start = 0
    group = config.num_attention_heads // config.num_key_value_heads
    for head in range(config.num_key_value_heads):
        for letter, size in zip("qkv", (group * config.head_dim, config.head_dim, config.head_dim), strict=True):
            projection = name.replace(".attention.wqkv.", f".self_attn.{letter}_proj.")
            yield projection, start, slice(head * size, (head + 1) * size)
            start += size


def as_llama(settings: Mapping[str, Any], weights: Mapping[str, Tensor], dtype: Any) -> LlamaForCausalLM:
    """Return a Llama model with an InternLM checkpoint's weights."""
    config = llama_config(settings)
    mapped = {}
    parts = defaultdict(list)
    for name, weight in weights.items():
        if ".attention.wqkv." in name:
            for projection, start, rows in split_attention(name, config):
                parts[projection].append(weight[start : start + rows.stop - rows.start])
        elif not name.endswith("inv_freq"):
            mapped[llama_name(name)] = weight
    mapped |= {name: torch.cat(heads) for name, heads in parts.items()}
    # Llama has a bias on all four attention projections or on none. InternLM3 can have it on some.
    for name in [name for name in mapped if config.attention_bias and ".self_attn." in name]:
        mapped.setdefault(name.replace(".weight", ".bias"), mapped[name].new_zeros(len(mapped[name])))
    model, report = LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=mapped, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    check_tensors(f"the {settings['model_type']} checkpoint", model, report)
    return model
