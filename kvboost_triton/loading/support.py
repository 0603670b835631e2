"""Which models the engine takes, and the reason for each that it does not."""

from __future__ import annotations

from transformers import PreTrainedConfig

from kvboost_triton.kv.spec import UnsupportedModel

TESTED = frozenset(
    [
        "gemma",
        "gemma2",
        "gemma3_text",
        "granite",
        "internlm2",
        "internlm3",
        "llama",
        "mistral",
        "mixtral",
        "olmo2",
        "phi",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "stablelm",
    ]
)
_ALIBI = "ALiBi biases"
_LEARNED = "learned position embeddings"
_WITHOUT_ROPE = {
    "bloom": _ALIBI,
    "mpt": _ALIBI,
    "gpt2": _LEARNED,
    "gpt_bigcode": _LEARNED,
    "gpt_neo": _LEARNED,
    "opt": _LEARNED,
}


def check_config(config: PreTrainedConfig, strict: bool) -> None:
    """Refuse what the config alone rules out, before any weights are read."""
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise UnsupportedModel(config, "the engine runs decoder-only models")
    if getattr(text, "alibi", False) or not getattr(text, "rope_parameters", None):
        other = _ALIBI if getattr(text, "alibi", False) else _WITHOUT_ROPE.get(config.model_type)
        found = f"it uses {other}" if other else "its config has no rope_parameters"
        raise UnsupportedModel(config, f"the engine needs rotary position embeddings (RoPE), and {found}")
    if others := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UnsupportedModel(config, f"it has layers of type {', '.join(sorted(others))}")
    if getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True):
        raise UnsupportedModel(config, "its attention is not causal")
    if strict and config.model_type not in TESTED:
        raise UnsupportedModel(
            config, f"the tested architectures are {', '.join(sorted(TESTED))}. Pass strict=False to try it anyway"
        )
