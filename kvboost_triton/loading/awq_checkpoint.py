"""Reads a 4-bit checkpoint's safetensors, one tensor at a time, into a model that starts empty."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from kvboost_triton.layers.linear import PackedLinear
from kvboost_triton.loading import towers
from kvboost_triton.loading.awq_formats import Scheme, repack
from kvboost_triton.loading.files import open_safetensors, weight_files
from kvboost_triton.loading.memory_plan import is_tied
from kvboost_triton.quantised import Encoding

_PIECE = 32 << 20
_IGNORED = re.compile(r"\.(weight_shape|rotary_emb\.inv_freq)$")


class _Entry(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str


def skeleton(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose parameters are on the meta device. Its buffers, which no checkpoint holds, are real."""
    thread = threading.get_ident()

    def hollow(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() == thread and not weight.is_meta:
            return nn.Parameter(torch.empty_like(weight, device="meta"), requires_grad=False)
        return None

    with nn.modules.module.register_module_parameter_registration_hook(hollow):  # type: ignore[arg-type]
        return build(config, dtype)


def build(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """A model for text, with random weights."""
    if not towers.is_wrapper(config):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    kind, config = towers.model_class(config)
    return kind._from_config(config, dtype=dtype).eval()


def _linears(model: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    return ((name, module) for name, module in list(model.named_modules()) if isinstance(module, nn.Linear))


def pack_as_configured(model: PreTrainedModel, scheme: Scheme) -> None:
    """Swap in the packed modules that the config leads one to expect."""
    for name, linear in _linears(model):
        skipped = any(
            re.match(pattern[3:], name) if pattern.startswith("re:") else pattern in name for pattern in scheme.skipped
        )
        if linear is not model.get_output_embeddings() and not skipped:
            size = linear.in_features, linear.out_features, Encoding("int4", scheme.group, "points")
            model.set_submodule(name, PackedLinear(*size, linear.bias is not None, model.dtype))


class Checkpoint:
    def __init__(self, name: str, scheme: Scheme, hub: dict[str, Any]) -> None:
        self._name, self._scheme = name, scheme
        self._entries: dict[str, _Entry] = {}
        if not (paths := weight_files(name, "model.safetensors", hub)):
            raise OSError(f"{name} has no model.safetensors, and 4-bit weights are read from nothing else")
        for path in paths:
            with open_safetensors(path) as file:
                for key in file.keys():  # noqa: SIM118
                    stored = file.get_slice(key)
                    self._entries[key] = _Entry(path, tuple(stored.get_shape()), stored.get_dtype())
        self._aliases: dict[str, str] = {}

    def shape(self, model: PreTrainedModel) -> None:
        """Give an empty model the packed modules that this checkpoint has, and check that every tensor fits."""
        wanted = set[str]()
        for name, linear in _linears(model):
            if f"{name}.{self._scheme.names[0]}" in self._entries:
                model.set_submodule(name, self._packed(name, linear, model.dtype))
                wanted |= {f"{name}.{field}" for field in self._scheme.names}
        self._tie(model)
        for key, tensor in model.state_dict().items():
            module, _, field = key.rpartition(".")
            if field == "bias" or not isinstance(model.get_submodule(module), PackedLinear):
                self._expect(self._aliases.get(key, key), tuple(tensor.shape))
                wanted.add(key)
        if unknown := [key for key in self._entries if key not in wanted and not _IGNORED.search(key)]:
            raise ValueError(f"{self._name} holds {unknown[0]}, for which a {model.config.model_type} model has no use")

    def fill(self, module: nn.Module, name: str, device: torch.device) -> None:
        """Read the tensors of one module, and not those of its children."""
        if isinstance(module, PackedLinear):
            weights = repack(self._scheme, lambda field: self._read(f"{name}.{field}"), module, device)
            module.codes, module.scales, module.zeros = weights
        for field, empty in module.state_dict(keep_vars=True).items():
            direct = "." not in field and (field == "bias" or not isinstance(module, PackedLinear))
            if direct:
                tensor = torch.empty_like(empty, device=device)
                flat, key = tensor.view(-1), f"{name}.{field}".lstrip(".")
                for start in range(0, len(flat), _PIECE):  # so that an embedding is never in memory twice
                    stored = self._read(key)
                    assert stored is not None
                    flat[start : start + _PIECE].copy_(stored.view(-1)[start : start + _PIECE])
                setattr(module, field, nn.Parameter(tensor, False) if isinstance(empty, nn.Parameter) else tensor)

    def _packed(self, name: str, linear: nn.Linear, dtype: torch.dtype) -> PackedLinear:
        scheme, (outputs, inputs) = self._scheme, linear.weight.shape
        keys = [f"{name}.{field}" for field in scheme.names]
        groups = scheme.groups(inputs, self._entries[keys[1]].shape if keys[1] in self._entries else None)
        if not groups or inputs % (32 * groups):
            raise ValueError(f"{name} has {groups} groups of {inputs} inputs, and a group must be a multiple of 32")
        for key, shape in zip(keys, scheme.shapes(inputs, outputs, groups), strict=True):
            if key in self._entries or not (key == keys[2] and scheme.symmetric):
                self._expect(key, shape, padded=scheme.layout == "gemv" and key != keys[0], words=key != keys[1])
        return PackedLinear(
            inputs,
            outputs,
            Encoding("int4", inputs // groups, "points"),
            f"{name}.bias" in self._entries or linear.bias is not None,
            dtype,
        )

    def _tie(self, model: PreTrainedModel) -> None:
        """Find a tied weight under the embedding's name, the head's, or both. If the two differ, untie them."""
        if not is_tied(model):
            return
        modules = model.get_input_embeddings(), model.get_output_embeddings()
        names = {module: name for name, module in model.named_modules()}
        keys = [f"{names[module]}.weight" for module in modules]
        first, second = map(self._read, keys)
        if first is not None and second is not None and not torch.equal(first, second):
            modules[1].weight = nn.Parameter(torch.empty_like(modules[1].weight), requires_grad=False)
        else:
            self._aliases = dict.fromkeys(keys, keys[1] if first is None and second is not None else keys[0])

    def _expect(self, key: str, shape: tuple[int, ...], padded: bool = False, words: bool = False) -> None:
        if (entry := self._entries.get(key)) is None:
            raise ValueError(f"{self._name} lacks the tensor {key}")
        wider = padded and len(entry.shape) == 2 and entry.shape[0] == shape[0] and entry.shape[1] > shape[1]
        if not (entry.shape == shape or wider) or not (entry.dtype == "I32" if words else "F" in entry.dtype):
            raise ValueError(
                f"{key} in {entry.path} is {entry.dtype} {list(entry.shape)}, where 4-bit {self._scheme.layout} "
                f"has {'int32' if words else 'floats'} {list(shape)}"
            )

    def _read(self, key: str) -> Tensor | None:
        """Map one tensor, in a mapping that ends with it, so that no whole shard is ever held."""
        if (key := self._aliases.get(key, key)) not in self._entries:
            return None
        with open_safetensors(self._entries[key].path) as file:
            return file.get_tensor(key)
