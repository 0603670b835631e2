"""Which models the engine takes, and the reason for each that it does not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from kvboost_triton.hf import multimodal
from kvboost_triton.hf.model_types import SWEPT, TESTED
from kvboost_triton.kv.spec import UnsupportedModel

_ALIBI = "ALiBi biases"
_LEARNED = "learned position embeddings"
_OTHER_POSITIONS = {
    "bloom": _ALIBI,
    "mpt": _ALIBI,
    "gpt2": _LEARNED,
    "gpt_bigcode": _LEARNED,
    "gpt_neo": _LEARNED,
    "opt": _LEARNED,
}
_DRAFT_HEADS = {"gemma4_assistant", "gemma4_unified_assistant"}
ATTENDING = {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid"}
SCANS = {"linear_attention", "mamba", "hybrid"}
_LAYER_TYPES = ATTENDING | SCANS | {"conv", "moe", "mlp"}
NEEDS_ROPE = "the engine needs rotary position embeddings (RoPE) or none, and it uses {}"


def _types(config: PreTrainedConfig) -> set[str]:
    return {config.model_type, config.get_text_config().model_type}


def is_tested(config: PreTrainedConfig) -> bool:
    """Whether the tests hold its family to transformers, so that it needs no trial at load."""
    return _types(config) <= TESTED


def is_accepted(config: PreTrainedConfig) -> bool:
    """Whether it loads without `strict=False`."""
    return config.model_type in SWEPT or _types(config) <= TESTED | SWEPT


@contextlib.contextmanager
def refusing_failures(config: PreTrainedConfig) -> Iterator[None]:
    """Refuse an untested model whose trial raises an error. For a tested one that is a fault, and stays as it is."""
    try:
        yield
    except (UnsupportedModel, torch.OutOfMemoryError):
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_tested(config):
            raise
        raise UnsupportedModel(config, f"a trial step raised {error!r}") from error


def check_config(config: PreTrainedConfig, strict: bool) -> None:
    """Refuse what the config alone rules out, before any weights are read. A trial decides on the rest."""
    if config.is_encoder_decoder or hasattr(config, "text_encoder"):
        raise UnsupportedModel(config, "the engine runs decoder-only models")
    if config.model_type in _DRAFT_HEADS:
        raise UnsupportedModel(config, "it is a draft head, which needs another model's hidden states and KV")
    text = config.get_text_config()
    if other := _ALIBI if getattr(text, "alibi", False) else _OTHER_POSITIONS.get(text.model_type):
        raise UnsupportedModel(config, NEEDS_ROPE.format(other))
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModel(config, f"it has layers of type {', '.join(sorted(others))}")
    if getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision") or not getattr(
        text, "is_causal", True
    ):
        raise UnsupportedModel(config, "its attention is not causal")
    if not isinstance(getattr(text, "max_position_embeddings", None), int):
        raise UnsupportedModel(config, "its config has no max_position_embeddings")
    if strict and not is_accepted(config) and not hasattr(config, "auto_map"):
        if multimodal.is_wrapper(config):
            kind = multimodal.model_class(config)[0]
        elif (kind := MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)) is None:
            return
        if not (kind._supports_attention_backend or kind._can_set_attn_implementation()):
            raise UnsupportedModel(config, "it does not attend through transformers' attention interface")
