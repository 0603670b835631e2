"""The attention function that the engine registers with transformers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from kvboost_triton.kv.spec import Attend, DeferredRope, LayerSpec
from kvboost_triton.layers import mla
from kvboost_triton.recurrence import StateShape
from kvboost_triton.rotation import HeadNorms

NAME = "kvboost_triton_engine"
FORM = "kvboost_form"
_WINDOW_IN_MASK = {"phimoe"}  # every layer has the config's window, and none passes it to the attention function
_NOTHING = torch.empty(0, device="cpu")


class Temperature(NamedTuple):
    """Llama 4 sharpens the attention of its layers without RoPE, by a step every `every` positions."""

    every: int
    strength: float

    def of(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        return (((positions + 1) // self.every).log1p() * self.strength + 1).to(dtype)[:, None, None]


class AttentionConfig(NamedTuple):
    number: int  # among the layers that attend
    chunk: int | None = None
    temperature: Temperature | None = None
    is_latent: bool = False
    halves: Collection[int] = ()  # the model's numbers of RoPE frequencies. Most tables of angles hold each twice
    head_norms: tuple[float, float] | None = None  # the eps and offset of a q_norm and a k_norm that wait for RoPE
    window: int | None = None  # of a model that puts its sliding window only in the attention mask


class StopForward(Exception):
    """Raised by an `Attend` that needs no more layers."""


@dataclass(slots=True)
class ForwardPass:
    """What the model's modules need to know about the forward pass that they are in."""

    attend: Attend
    long_rows: Tensor  # [rows], not zero where the row's request uses longrope's long factors
    positions: Tensor  # [rows]
    live: Tensor  # [rows], negative where a row is only padding
    attend_pre_rope: Callable[..., Tensor] | None = None  # takes q and k before RoPE, and then a `DeferredRope`
    adapters: Tensor | None = None  # [rows], each row's slot
    keep: Tensor = _NOTHING  # the rows that the head sees
    recur: Callable[..., Tensor] | None = None  # takes a state's number, an operation's name and its arguments
    # What one module leaves for another:
    state_shapes: list[StateShape] = field(default_factory=list)  # of the recurrent operations so far
    angles: tuple[Tensor, ...] = ()  # those of the current layer's RoPE
    cos_sin: dict[int, tuple[Tensor, ...]] = field(
        default_factory=dict
    )  # a cos and its `DeferredRope`'s tables, by its id
    normed: tuple[nn.Module, Tensor, Tensor] | None = None  # a norm, its input and its output
    products: dict[nn.Module, tuple[Tensor, dict[int, Tensor]]] = field(default_factory=dict)  # merged, by input


# Some architectures drop unknown keywords on the way down to attention, so this travels beside the call.
CURRENT: ContextVar[ForwardPass] = ContextVar("forward_pass")


def current_pass() -> ForwardPass:
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("this is an engine's private copy of the model; call the engine's methods") from None


def _by_row(x: Tensor) -> Tensor:
    """From [1, heads, rows, head_size] to [rows, heads, head_size], in one call."""
    (batch, heads, rows, size) = x.shape
    (_, by_head, by_row, by_channel) = x.stride()
    if batch != 1:
        raise NotImplementedError("its attention has a batch of its own")
    return x.as_strided((rows, heads, size), (by_row, by_head, by_channel))


def _turn(module: Any, form: AttentionConfig, forward_pass: ForwardPass) -> DeferredRope:
    """Take what the current layer has left undone."""
    angles = forward_pass.angles
    forward_pass.angles = ()
    if id(angles[0]) not in forward_pass.cos_sin:
        width = angles[0].shape[2]
        half = width // 2 if width // 2 in form.halves else width
        # The kernel needs contiguous rows, and some releases of transformers hand over transposed tables.
        tables = (table if table.stride(2) == 1 else table.contiguous() for table in angles)
        forward_pass.cos_sin[id(angles[0])] = angles[0], *(table[0, :, :half] for table in tables)
    _, cos, sin = forward_pass.cos_sin[id(angles[0])]
    return DeferredRope(
        cos, sin, form.head_norms and HeadNorms(module.q_norm.weight, module.k_norm.weight, *form.head_norms)
    )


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
    q = _by_row(query)
    k = _by_row(key)
    v = _by_row(value)
    _, heads, head_size = q.shape
    scale = head_size**-0.5 if scaling is None else scaling
    form, forward_pass = vars(module).get(FORM) or AttentionConfig(module.layer_idx), current_pass()  # type: ignore[arg-type]
    window = form.window or sliding_window
    layer = LayerSpec(form.number, scale, window, softcap, heads, k.size(1), k.size(2), form.chunk, others.get("s_aux"))
    if form.temperature:
        q = q * form.temperature.of(forward_pass.positions, q.dtype)
    if form.is_latent:
        return mla.attend(module, layer, q, k, v, forward_pass.attend).contiguous()[None], None
    if forward_pass.angles and forward_pass.attend_pre_rope:
        return forward_pass.attend_pre_rope(layer, q, k, v, _turn(module, form, forward_pass)).contiguous()[None], None
    return forward_pass.attend(layer, q, k, v).contiguous()[None], None  # some models take a view of it


def install(model: PreTrainedModel) -> None:
    """Route a model's attention here, and note on each module what transformers does not pass to the function."""
    config = model.config.get_text_config()
    config._attn_implementation, kinds = NAME, getattr(config, "layer_types", None) or ()
    halves = {len(buffer) for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    modules: list[Any] = [module for module in model.modules() if getattr(module, "layer_idx", None) is not None]
    window = config.sliding_window if config.model_type in _WINDOW_IN_MASK else None
    for module in modules:
        # Phi-4's image embedding has a layer_idx too, which counts back from the end of its tower.
        is_chunked = 0 <= module.layer_idx < len(kinds) and kinds[module.layer_idx] == "chunked_attention"
        temperature = None
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            # The module would take a row's index for its position.
            temperature = Temperature(module.floor_scale, module.attn_scale)
            module.attn_temperature_tuning = False
        chunk = config.attention_chunk_size if is_chunked else None
        is_latent = mla.keep_compressed(module)
        vars(module)[FORM] = AttentionConfig(module.layer_idx, chunk, temperature, is_latent, halves, window=window)


def renumber(model: nn.Module, attending: Sequence[int]) -> None:
    """Count only these of a model's layers from now on."""
    for module in model.modules():
        if (form := vars(module).get(FORM)) and form.number in attending:
            vars(module)[FORM] = form._replace(number=attending.index(form.number))


AttentionInterface.register(NAME, _attention)
