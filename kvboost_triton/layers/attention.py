"""The attention function that the engine registers with transformers."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from kvboost_triton.kv.spec import Attend, LayerSpec

NAME = "kvboost_triton_engine"


class StopForward(Exception):
    """Raised by an `Attend` that needs no more layers."""


@dataclass(frozen=True)
class ForwardPass:
    """What the model's modules need to know about the forward pass that they are in."""

    attend: Attend
    long_rows: Tensor  # [rows], not zero where the row's request uses longrope's long factors
    attend_unturned: Callable[..., Tensor] | None = None  # takes q and k before RoPE, and then its cos and sin
    angles: list[Tensor] = field(default_factory=list)  # those that the current layer has left to us
    products: dict[nn.Module, tuple[Tensor, dict[int, Tensor]]] = field(default_factory=dict)  # merged, by input


# Some architectures drop unknown keywords on the way down to attention, so this travels beside the call.
CURRENT: ContextVar[ForwardPass] = ContextVar("forward_pass")


def current_pass() -> ForwardPass:
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("this is an engine's private copy of the model; call the engine's methods") from None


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
    if attention_mask is not None or others.get("s_aux") is not None:
        raise NotImplementedError("its attention has a mask or learned sinks of its own")
    q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    number: Any = module.layer_idx
    _, heads, head_size = q.shape
    scale = head_size**-0.5 if scaling is None else scaling
    layer, forward_pass = LayerSpec(number, scale, sliding_window, softcap, heads, *k.shape[1:]), current_pass()
    if forward_pass.angles and forward_pass.attend_unturned:
        cos, sin = (table[0, :, : table.shape[2] // 2] for table in forward_pass.angles)  # the halves are equal
        forward_pass.angles.clear()
        return forward_pass.attend_unturned(layer, q, k, v, cos, sin)[None], None
    return forward_pass.attend(layer, q, k, v)[None], None


AttentionInterface.register(NAME, _attention)
