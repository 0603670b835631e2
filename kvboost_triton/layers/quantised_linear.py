"""Provides the modules whose weights stay quantised. They are made empty, on the meta device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kvboost_triton.backend import registry
from kvboost_triton.quantised import OUTPUT_AXES, Encoding, Quantised

_TOKEN_MULTIPLE = 16  # Triton compiles again for a count that this does not divide


class PackedWeights(nn.Module):
    """Holds one quantised matrix, or one for each expert.

    With an `order`, stored input i is the model's input `order[i]`.
    """

    codes: Tensor
    order: Tensor | None

    def hold(self, encoding: Encoding, shape: Sequence[int], dtype: torch.dtype, ordered: bool = False) -> Any:
        """Register empty buffers for weights of this encoding and shape, and return the module."""
        self.layout = encoding.layout
        self.ops = registry.load("torch")
        weights = encoding.empty(shape, dtype)
        self.weight_dtype = weights.weight_dtype
        for name, tensor in zip(OUTPUT_AXES, weights.tensors, strict=True):
            self.register_buffer(name, tensor)
        order = torch.empty((*shape[:-2], shape[-1]), dtype=torch.int64, device="meta")
        self.register_buffer("order", order if ordered else None)
        return self

    @property
    def weights(self) -> Quantised:
        parts: Any = self._buffers
        return Quantised(self.layout, parts["codes"], parts["scales"], parts["zeros"], parts["high"], self.weight_dtype)

    @property
    def weight(self) -> Tensor:
        """An empty tensor of the weights' dtype and device, which is all that some models read from `weight`."""
        weights = self.weights
        return weights.scales[:0].to(weights.dtype)


class PackedLinear(PackedWeights):
    """Stands in for an nn.Linear."""

    bias: Tensor | None

    def __init__(
        self, inputs: int, outputs: int, encoding: Encoding, biased: bool, dtype: torch.dtype, ordered: bool = False
    ) -> None:
        super().__init__()
        self.in_features = inputs
        self.out_features = outputs
        self.hold(encoding, (outputs, inputs), dtype, ordered)
        self.register_buffer("bias", torch.empty(outputs, dtype=dtype, device="meta") if biased else None)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        order = self._buffers["order"]
        rows = rows if order is None else rows.index_select(1, order)
        out = self.ops.quantised_matmul(rows, self.weights, self._buffers["bias"])
        return out.view(*x.shape[:-1], self.out_features)


class PackedEmbedding(PackedWeights, nn.Embedding):  # type: ignore[override]
    """Looks up quantised rows. It is mixed in below a model's own class, so Gemma's still scales the result."""

    def forward(self, tokens: Tensor) -> Tensor:
        count = tokens.numel()
        rows = nn.functional.pad(tokens.flatten(), (0, -count % _TOKEN_MULTIPLE))
        return self.ops.unpack_weights(self.weights.take(rows))[:count].view(*tokens.shape, -1)


@functools.cache
def _embedding_class(kind: type) -> type:
    return PackedEmbedding if kind is nn.Embedding else type(kind.__name__, (kind, PackedEmbedding), {})


def pack_embedding(module: Any, encoding: Encoding, dtype: torch.dtype) -> None:
    del module.weight
    module.__class__ = _embedding_class(module.__class__)
    module.hold(encoding, (module.num_embeddings, module.embedding_dim), dtype)


def use(model: nn.Module, chosen: registry.Ops, but: nn.Module | None = None) -> None:
    """Give the chosen kernels to all quantised modules of a model, except `but`."""
    for module in model.modules():
        if isinstance(module, PackedWeights) and module is not but:
            module.ops = chosen
