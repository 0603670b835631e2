"""Tracks which of a GGUF file's settings have been applied, so that none is silently ignored.

Keys are given without the architecture's prefix.
"""

from __future__ import annotations

import re
import warnings
from typing import Any

import numpy as np

# Ollama's spellings.
_ALIASES = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
}
# A model that disagreed with one of these would not fit the file's tensors. StableLM's `use_parallel_residual` is
# true in files of models that have none, so llama.cpp too goes by the tensors.
_SHOWN_BY_TENSORS = """
    vocab_size embedding_length feed_forward_length use_parallel_residual shortconv.l_cache ssm.conv_kernel
    ssm.inner_size attention.head_count attention.head_count_kv attention.value_length attention.value_length_swa
    expert_feed_forward_length expert_shared_feed_forward_length expert_shared_count leading_dense_block_count
"""
# These do not change the logits of text. A text token has the same position in every section of a multimodal RoPE.
_WITHOUT_EFFECT = """
    pooling_type embedding_length_out n_deepstack_layers image_token_id vision_start_token_id vision_end_token_id
    rope.dimension_sections rope.mrope_section rope.mrope_interleaved mrope_sections rope.scaling.finetuned
"""
_HARMLESS = frozenset((_SHOWN_BY_TENSORS + _WITHOUT_EFFECT).split())
_OTHER_PARTS = "vision.", "audio.", "mm.", "classifier."
# The values at which a key asks for nothing. Any other is refused, unless the model has a setting for the key.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_length_per_layer_input": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "router_logit_softcapping": (0,),
    "ssm.v_head_reordered": (True,),
    "tensor_data_layout": ("Meta AI original pth", "jploski"),
}
_ROTATED = re.compile(r"\w+\.hadamard\.")  # as in PrismML's files, under a prefix of the maker's own


def is_same(stored: Any, configured: Any) -> bool:
    """Return whether a config's value is the file's, which holds its floats in 32 bits."""
    if isinstance(stored, float) and isinstance(configured, int | float):
        return bool(np.float32(stored) == np.float32(configured))
    return bool(stored == configured)


class ModelKeys:
    """Holds the keys of a file's architecture. Whoever applies one takes it, and `finish` judges the rest."""

    def __init__(self, reader: Any) -> None:
        self.architecture: str = reader.get_field("general.architecture").contents()
        if rotated := next(filter(_ROTATED.match, reader.fields), None):
            raise ValueError(f"its weights are rotated, as {rotated} says; use a file with plain weights")
        prefix = f"{self.architecture}."
        self._values = {
            key.removeprefix(prefix): field.contents() for key, field in reader.fields.items() if key.startswith(prefix)
        }
        for alias in self._values.keys() & _ALIASES:
            self._values.setdefault(_ALIASES[alias], self._values.pop(alias))
        self._taken: set[str] = set()

    def take(self, key: str, default: Any = None) -> Any:
        """Return a key's value, and count the key as applied."""
        self._taken.add(key)
        return self._values.get(key, default)

    def peek(self, key: str) -> Any:
        """Return a key's value, or None, and leave the key to whoever applies it."""
        return self._values.get(key)

    def require(self, key: str) -> Any:
        if (value := self.take(key)) is None:
            raise ValueError(
                f"it lacks the key {self.architecture}.{key}; convert the model again, or use its safetensors"
            )
        return value

    def per_layer(self, key: str) -> list[Any]:
        """Take a key that holds either one value, or a list with a value for each layer."""
        values = self.require(key)
        layers = self.require("block_count") - self.take("nextn_predict_layers", 0)
        if not isinstance(values, list):
            return [values] * layers
        if len(values) < layers:
            raise self.refusal(key)
        return values[:layers]

    def one_for_all(self, key: str, ignoring: int | None = None) -> int:
        """Take a size that may be listed for each layer, and refuse it if the layers differ."""
        sizes = set(self.per_layer(key)) - {ignoring}
        if len(sizes) != 1:
            raise self.refusal(key)
        return sizes.pop()

    def expect(self, key: str, *allowed: Any) -> None:
        """Take a key that the model has no setting for, and refuse it unless it says what the model does anyway."""
        value = self.take(key)
        if value is not None and not any(is_same(value, option) for option in allowed):
            raise self.refusal(key)

    def refusal(self, key: str) -> ValueError:
        return ValueError(f"it sets {self._stated(key)}, which the engine cannot apply; use the model's safetensors")

    def _stated(self, key: str) -> str:
        return f"{self.architecture}.{key} = {self._values[key]!r}"

    def finish(self, strict: bool) -> None:
        """Refuse each key that nobody took and that may change the output. `strict=False` admits the unknown ones."""
        left = [key for key in self._values if key not in self._taken | _HARMLESS and not key.startswith(_OTHER_PARTS)]
        for key in left:
            if key in _NEUTRAL:
                self.expect(key, *_NEUTRAL[key])
        if unknown := ", ".join(self._stated(key) for key in left if key not in _NEUTRAL):
            cause = f"sets {unknown}, which the engine does not know and which may change the output"
            if strict:
                raise ValueError(f"it {cause}; use the model's safetensors, or pass strict=False to ignore that")
            warnings.warn(f"the GGUF file {cause}", stacklevel=2)
