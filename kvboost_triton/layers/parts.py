"""Finds a model's parts: its text decoder, which may be wrapped with other towers, its layers and its tensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel


def decoder_of(model: PreTrainedModel) -> Any:
    """Return the module that takes tokens to hidden states. For Llama 4, `get_decoder` includes the head."""
    decoder = model.get_decoder()
    if isinstance(decoder, nn.Linear):  # ModernBERT calls its head `decoder`
        return model.base_model
    return decoder.model if hasattr(decoder, "lm_head") and hasattr(decoder, "model") else decoder


def layers_of(model: PreTrainedModel) -> nn.ModuleList | None:
    layers = getattr(decoder_of(model), "layers", None)
    return layers if isinstance(layers, nn.ModuleList) else None


def is_tied(model: PreTrainedModel) -> bool:
    """Return whether the head uses the embedding's table, which then has to be on the device."""
    head = model.get_output_embeddings()
    return head is not None and not set(tensors(head)).isdisjoint(tensors(model.get_input_embeddings()))


def vocabulary_size(model: PreTrainedModel) -> int:
    """Return the rows of the embedding, which PEFT may have wrapped."""
    return next(
        module.num_embeddings for module in model.get_input_embeddings().modules() if hasattr(module, "num_embeddings")
    )


def tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def plain_tensors(tensor: Any) -> list[Tensor]:
    """Return a tensor itself or, for a subclass that wraps others, the tensors that hold its bytes."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return [tensor]
    return [plain for name in tensor.__tensor_flatten__()[0] for plain in plain_tensors(getattr(tensor, name))]
