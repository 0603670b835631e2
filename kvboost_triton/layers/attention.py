"""The attention function that the engine registers with transformers."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

NAME = "kvboost_triton_engine"


class Layer(NamedTuple):
    """How one layer attends."""

    number: int
    scale: float
    window: int | None
    softcap: float | None

    @property
    def options(self) -> dict[str, Any]:
        return {"scale": self.scale, "window": self.window, "softcap": self.softcap}


Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]  # q, k, v and the result are [rows, heads, head_size]


class StopForward(Exception):
    """Raised by an `Attend` that needs no more layers."""


@dataclass(frozen=True)
class Step:
    """What the model's modules need to know about the forward pass that they are in."""

    attend: Attend
    long_rows: Tensor  # [rows], not zero where the row's request uses longrope's long factors
    attend_unturned: Callable[..., Tensor] | None = None  # takes q and k before RoPE, and then its cos and sin
    angles: list[Tensor] = field(default_factory=list)  # those that the current layer has left to us
    products: dict[nn.Module, tuple[Tensor, dict[int, Tensor]]] = field(default_factory=dict)  # merged, by input


# Some architectures drop unknown keywords on the way down to attention, so the step travels beside the call.
STEP: ContextVar[Step] = ContextVar("step")


def current_step() -> Step:
    try:
        return STEP.get()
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
    number: Any = module.layer_idx
    layer = Layer(number, query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap)
    q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    step = current_step()
    if step.angles and step.attend_unturned:
        cos, sin = (own[0, :, : own.shape[2] // 2] for own in step.angles)  # their second halves repeat the first
        step.angles.clear()
        return step.attend_unturned(layer, q, k, v, cos, sin)[None], None
    return step.attend(layer, q, k, v)[None], None


AttentionInterface.register(NAME, _attention)
