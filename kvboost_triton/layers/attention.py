"""Provides the attention function that the engine registers with transformers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from kvboost_triton.kv.spec import DeferredRope, LayerSpec
from kvboost_triton.layers import mla
from kvboost_triton.layers.context import ForwardPass, current_pass
from kvboost_triton.rotation import HeadNorms

NAME = "kvboost_triton_engine"
CONFIG_KEY = "kvboost_attention_config"  # the attribute that holds a module's `AttentionConfig`
_WINDOW_IN_MASK = {"phimoe"}  # every layer has the config's window, and none passes it to the attention function


class Temperature(NamedTuple):
    """Holds Llama 4's query scale for layers without RoPE, which rises by a step every `every` positions."""

    every: int
    strength: float

    def of(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        return (((positions + 1) // self.every).log1p() * self.strength + 1).to(dtype)[:, None, None]


class AttentionConfig(NamedTuple):
    """Holds what the attention function needs to know about a module, and transformers does not pass to it."""

    number: int  # among the layers that attend
    chunk: int | None = None
    temperature: Temperature | None = None
    is_latent: bool = False
    halves: Collection[int] = ()  # the model's numbers of RoPE frequencies. Most tables of angles hold each twice
    head_norms: tuple[float, float] | None = None  # the eps and offset of a q_norm and a k_norm that wait for RoPE
    window: int | None = None  # of a model that puts its sliding window only in the attention mask


class StopForward(Exception):
    """Raised by an `Attend` that needs no more layers."""


def _token_major(x: Tensor) -> Tensor:
    """Return [1, heads, tokens, head_size] as a view of [tokens, heads, head_size], in one call."""
    batch, heads, num_tokens, head_size = x.shape
    _, head_stride, token_stride, channel_stride = x.stride()
    if batch != 1:
        raise NotImplementedError("its attention has a batch of its own")
    return x.as_strided((num_tokens, heads, head_size), (token_stride, head_stride, channel_stride))


def _take_deferred_rope(module: Any, config: AttentionConfig, forward_pass: ForwardPass) -> DeferredRope:
    """Return the RoPE that the current layer has skipped, and clear it from the forward pass."""
    angles = forward_pass.angles
    forward_pass.angles = ()
    if id(angles[0]) not in forward_pass.cos_sin:
        width = angles[0].shape[2]
        half = width // 2 if width // 2 in config.halves else width
        # The kernel needs contiguous rows, and some releases of transformers hand over transposed tables.
        tables = (table if table.stride(2) == 1 else table.contiguous() for table in angles)
        forward_pass.cos_sin[id(angles[0])] = angles[0], *(table[0, :, :half] for table in tables)
    _, cos, sin = forward_pass.cos_sin[id(angles[0])]
    norms = HeadNorms(module.q_norm.weight, module.k_norm.weight, *config.head_norms) if config.head_norms else None
    return DeferredRope(cos, sin, norms)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
    q = _token_major(query)
    k = _token_major(key)
    v = _token_major(value)
    _, heads, head_size = q.shape
    scale = head_size**-0.5 if scaling is None else scaling
    config = vars(module).get(CONFIG_KEY) or AttentionConfig(module.layer_idx)  # type: ignore[arg-type]
    forward_pass = current_pass()
    window = config.window or sliding_window
    layer = LayerSpec(
        config.number, scale, window, softcap, heads, k.size(1), k.size(2), config.chunk, others.get("s_aux")
    )
    if config.temperature:
        q = q * config.temperature.of(forward_pass.positions, q.dtype)
    if config.is_latent:
        out = mla.attend(module, layer, q, k, v, forward_pass.attend)
    elif forward_pass.angles and forward_pass.attend_pre_rope:
        out = forward_pass.attend_pre_rope(layer, q, k, v, _take_deferred_rope(module, config, forward_pass))
    else:
        out = forward_pass.attend(layer, q, k, v)
    return out.contiguous()[None], None  # some models take a view of it


def install(model: PreTrainedModel) -> None:
    """Route a model's attention here, and note on each module what transformers does not pass to the function."""
    config = model.config.get_text_config()
    config._attn_implementation = NAME
    layer_types = getattr(config, "layer_types", None) or ()
    halves = {len(buffer) for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    modules: list[Any] = [module for module in model.modules() if getattr(module, "layer_idx", None) is not None]
    window = config.sliding_window if config.model_type in _WINDOW_IN_MASK else None
    for module in modules:
        # Phi-4's image embedding has a layer_idx too, which counts back from the end of its tower.
        is_chunked = 0 <= module.layer_idx < len(layer_types) and layer_types[module.layer_idx] == "chunked_attention"
        temperature = None
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            # The module would take a token's index in the batch for its position.
            temperature = Temperature(module.floor_scale, module.attn_scale)
            module.attn_temperature_tuning = False
        chunk = config.attention_chunk_size if is_chunked else None
        is_latent = mla.keep_compressed(module)
        vars(module)[CONFIG_KEY] = AttentionConfig(
            module.layer_idx, chunk, temperature, is_latent, halves, window=window
        )


def renumber(model: nn.Module, attending: Sequence[int]) -> None:
    """Number the attention modules from 0, counting only the layers in `attending`."""
    for module in model.modules():
        if (config := vars(module).get(CONFIG_KEY)) and config.number in attending:
            vars(module)[CONFIG_KEY] = config._replace(number=attending.index(config.number))


AttentionInterface.register(NAME, _attention)
