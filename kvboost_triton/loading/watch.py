"""Notices what the caller does to the model that an engine was made from.

Version counters prove nothing: fused optimisers and writes through `.data` do not advance them. So each check
compares the whole tree of modules, and a checksum of every tensor.
"""

from __future__ import annotations

import enum
import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvboost_triton.hf import module_tree
from kvboost_triton.layers.parts import plain_tensors
from kvboost_triton.model.checksums import RepeatedChecksums
from kvboost_triton.model.runner import Runner


class Change(enum.Enum):
    """Says what a caller has changed in a model."""

    NONE = enum.auto()
    VALUES = enum.auto()  # only of parameters that the engine shares, so it computes with the new ones already
    MODEL = enum.auto()  # of anything else, so the engine has to be built again


class Outline(NamedTuple):
    """Describes a model at one moment, except for the values in its tensors."""

    description: list[Any]  # which refers to no part of the model
    tensors: list[Tensor]


def outline(model: nn.Module, shared: frozenset[int] = frozenset(), with_devices: bool = True) -> Outline:
    """Describe a model. Tensors whose `id` is in `shared` are described by their addresses too."""
    tensors: dict[int, Tensor] = {}
    configs: dict[int, Any] = {}

    def of_object(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors.update((id(plain), plain) for plain in plain_tensors(value))
            device = value.device if with_devices else None
            place = (id(value), value.data_ptr()) if id(value) in shared else device
            return value.dtype, value.shape, value.stride(), place
        if isinstance(value, PreTrainedConfig):
            if id(value) not in configs:
                configs[id(value)] = module_tree.frozen(module_tree.config_settings(value), of_object)
            return configs[id(value)]
        return type(value), id(getattr(value, "__func__", value))

    description = [
        (
            name,
            type(module),
            type(module).forward,
            module_tree.frozen(module_tree.state(module), of_object),
        )
        for name, module in model.named_modules(remove_duplicate=False)
    ]
    return Outline(description, list(tensors.values()))


class ModelWatch:
    """Compares a model with what it was when a runner was made from it, or when that failed."""

    def __init__(self, model: PreTrainedModel, runner: Runner | None = None, follows_device: bool = True) -> None:
        self._shared = frozenset(map(id, runner.shared.tensors if runner else ()))
        self._follows_device = follows_device
        has_copies = runner and any(id(weight) not in self._shared for weight in model.parameters())
        # Where the engine has copies, the caller can free the original by dropping it.
        self._model = weakref.ref(model) if has_copies else lambda: model
        self._description, tensors = outline(model, self._shared, follows_device)
        self._checksums = None
        if runner:
            self._checksums = RepeatedChecksums(tensors, runner.pool.ops, runner.spec.device if runner.graphs else None)
            self._sums = self._checksums(tensors)

    @property
    def model(self) -> PreTrainedModel | None:
        """The model, unless the caller has freed it, by dropping it or by moving it to the meta device."""
        model = self._model()
        return None if model is None or all(weight.is_meta for weight in model.parameters()) else model

    def check(self, model: PreTrainedModel) -> Change:
        """Return what has changed. New values of shared parameters are reported once."""
        description, tensors = outline(model, self._shared, self._follows_device)
        if description != self._description:
            return Change.MODEL
        if self._checksums is None:
            return Change.NONE
        if any(tensor.is_meta for tensor in tensors):
            return Change.MODEL
        sums = self._checksums(tensors)
        if sums == self._sums:
            return Change.NONE
        changed = [tensor for tensor, new, old in zip(tensors, sums, self._sums, strict=True) if new != old]
        if not all(isinstance(tensor, nn.Parameter) and id(tensor) in self._shared for tensor in changed):
            return Change.MODEL
        self._sums = sums
        return Change.VALUES
