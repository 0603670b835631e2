"""Finds the text decoder in a model, which may be wrapped with other towers."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedModel


def decoder_of(model: PreTrainedModel) -> Any:
    """The module that takes tokens to hidden states. For Llama 4, transformers names the one with the head."""
    decoder = model.get_decoder()
    return decoder.model if hasattr(decoder, "lm_head") and hasattr(decoder, "model") else decoder
