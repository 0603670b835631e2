"""Notices when the caller moves or casts the model that an engine was made from."""

from __future__ import annotations

import weakref

import torch
from transformers import PreTrainedModel


def _placement(model: PreTrainedModel) -> list[tuple[torch.device, torch.dtype]]:
    return [(weight.device, weight.dtype) for weight in model.parameters()]


class ModelWatch:
    """Remembers where a model's weights are. It does not keep the model alive."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)
        self._placement = _placement(model)

    def changed_model(self) -> PreTrainedModel | None:
        """Return the model if it has been moved or cast since this watch was made."""
        model = self._model()
        return model if model is not None and _placement(model) != self._placement else None
