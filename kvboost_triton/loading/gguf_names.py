"""Finds the place in the model of each tensor in a GGUF file, by transformers' own rules for its architecture."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import modeling_gguf_pytorch_utils as older
from transformers.core_model_loading import WeightConverter
from transformers.integrations.gguf import utils as newer

from kvboost_triton.layers import experts
from kvboost_triton.loading.checkpoint import Portion
from kvboost_triton.loading.gguf_blocks import stored_matrix
from kvboost_triton.loading.names import renamer
from kvboost_triton.loading.stored import Stored

_OF_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down|gate_up)_exps\.weight")
_OF_KV = re.compile(r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight")
_OF_TEXT_MODEL = "blk.", "output", "token_embd", "per_layer_"


class Mapped(NamedTuple):
    key: str | None
    change: Callable[[Tensor], Tensor]  # to the model's form. It only reorders the rows of a matrix
    order: Tensor | None = None  # of a matrix's inputs


def _older_rules(architecture: str, model: PreTrainedModel) -> Callable[[str], Mapped]:
    processor = older.TENSOR_PROCESSORS.get(architecture, older.TensorProcessor)(config=model.config.to_dict())
    keys = older.get_gguf_hf_weights_map(model, processor, architecture)

    def change(name: str, tensor: Tensor) -> Tensor:
        return torch.from_numpy(np.array(processor.process(weights=tensor.numpy(), name=name).weights))

    return lambda name: Mapped(
        keys.get(name) or keys.get(name.removesuffix(".weight")), functools.partial(change, name)
    )


def _newer_rules(architecture: str, model: PreTrainedModel) -> Callable[[str], Mapped]:
    rules = newer.get_gguf_conversion_mapping(architecture, model.config)
    rename, converters = renamer(rules), [rule for rule in rules if isinstance(rule, WeightConverter)]
    operations = {pattern: converter.operations for converter in converters for pattern in converter.source_patterns}

    def apply(tensor: Tensor, step: Any) -> Tensor:
        return step.convert({"x": tensor}, source_patterns=["x"], target_patterns=["x"])["x"]

    def mapped(name: str) -> Mapped:
        key, pattern = rename(name)
        steps = operations.get(pattern, [])
        if order := [step.input_permutation for step in steps if hasattr(step, "input_permutation")]:
            return Mapped(key, lambda tensor: tensor, order[0])
        return Mapped(key, functools.partial(functools.reduce, apply, steps))

    return mapped


def pieces(reader: Any, model: PreTrainedModel) -> Iterator[tuple[str, Portion]]:
    """Raises ValueError for a tensor of the text model that has no place."""
    import gguf

    architecture, shapes = reader.get_field("general.architecture").contents(), model.state_dict()
    mapped = (_newer_rules if newer.is_gguf_arch_supported(architecture) else _older_rules)(architecture, model)
    names, grouped = {module: name for name, module in model.named_modules()}, experts.by_layer(model)
    layers_with_kv = model.config.num_hidden_layers - getattr(model.config, "num_kv_shared_layers", 0)
    sharing = range(layers_with_kv, model.config.num_hidden_layers)
    for tensor in reader.tensors:
        if (found := _OF_KV.fullmatch(tensor.name)) and int(found[1]) in sharing:
            continue  # Gemma 4's files keep these in the layers that use another layer's KV
        if (found := _OF_EXPERTS.fullmatch(tensor.name)) and (module := grouped.get(int(found[1]))):
            (up, down), count = experts.stack_names(module), tensor.data.shape[1]
            rows = {"gate": slice(count), "up": slice(-count, None)}.get(found[2], slice(None))
            for expert, data in enumerate(tensor.data):
                yield (
                    f"{names[module]}.{down if found[2] == 'down' else up}",
                    Portion(stored_matrix(tensor, data), expert, rows),
                )
            continue
        key, change, order = mapped(tensor.name)
        if key is None or key not in shapes:
            if tensor.name.startswith(_OF_TEXT_MODEL) and not (key or "").startswith("mtp."):
                raise ValueError(f"it holds {tensor.name}, for which a {model.config.model_type} model has no use")
        elif shapes[key].ndim == tensor.data.ndim == 2 and len(tensor.data) > 1 and key.endswith("weight"):
            sources = change(index := torch.arange(len(tensor.data))[:, None])
            places = slice(None) if torch.equal(sources, index) else sources[:, 0].argsort()
            yield key, Portion(stored_matrix(tensor, tensor.data, order), None, places)
        else:
            small = change(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
            yield key, Portion(Stored(tensor.name, tuple(small.shape), functools.partial(_rows_of, small)))


def _rows_of(tensor: Tensor, rows: slice, device: torch.device) -> Tensor:
    return torch.atleast_1d(tensor)[rows].to(device)
