"""Decides which models the engine takes, and gives the reason for each that it refuses."""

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
# Entries of a config's `layer_types`: those that attend, those that run a recurrent scan, and all that are supported.
ATTENDING = {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid"}
SCANS = {"linear_attention", "mamba", "hybrid"}
_LAYER_TYPES = ATTENDING | SCANS | {"conv", "moe", "mlp"}
NEEDS_ROPE = "the engine needs rotary position embeddings (RoPE) or none, and it uses {}"


def _types(config: PreTrainedConfig) -> set[str]:
    return {config.model_type, config.get_text_config().model_type}


def is_tested(config: PreTrainedConfig) -> bool:
    """Return whether the tests compare this family with transformers, so that it needs no such check at load."""
    return _types(config) <= TESTED


def is_accepted(config: PreTrainedConfig) -> bool:
    """Return whether a model loads without `strict=False`."""
    return config.model_type in SWEPT or _types(config) <= TESTED | SWEPT


@contextlib.contextmanager
def refusing_failures(config: PreTrainedConfig) -> Iterator[None]:
    """Turn an error in an untested model's dry run into a refusal. In a tested model it is a bug, and is left alone."""
    try:
        yield
    except (UnsupportedModel, torch.OutOfMemoryError):
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_tested(config):
            raise
        raise UnsupportedModel(config, f"a dry run raised {error!r}") from error


def check_config(config: PreTrainedConfig, strict: bool) -> None:
    """Refuse what the config alone rules out, before any weights are read. Dry runs decide on the rest."""
    if config.is_encoder_decoder or hasattr(config, "text_encoder"):
        raise UnsupportedModel(config, "the engine runs decoder-only models")
    if config.model_type in _DRAFT_HEADS:
        raise UnsupportedModel(config, "it is a draft head, which needs another model's hidden states and KV")
    text = config.get_text_config()
    positions = _ALIBI if getattr(text, "alibi", False) else _OTHER_POSITIONS.get(text.model_type)
    if positions:
        raise UnsupportedModel(config, NEEDS_ROPE.format(positions))
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModel(config, f"it has layers of type {', '.join(sorted(others))}")
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision")
    if is_bidirectional or not getattr(text, "is_causal", True):
        raise UnsupportedModel(config, "its attention is not causal")
    if not isinstance(getattr(text, "max_position_embeddings", None), int):
        raise UnsupportedModel(config, "its config has no max_position_embeddings")
    if strict and not is_accepted(config) and not hasattr(config, "auto_map"):
        if multimodal.is_wrapper(config):
            model_class = multimodal.model_class(config)[0]
        elif (model_class := MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)) is None:
            return
        if not (model_class._supports_attention_backend or model_class._can_set_attn_implementation()):
            raise UnsupportedModel(config, "it does not attend through transformers' attention interface")
