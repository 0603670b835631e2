"""What was found out about a model at load. Nothing changes it afterwards."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig


class UnsupportedModel(ValueError):
    def __init__(self, config: PreTrainedConfig, reason: str) -> None:
        super().__init__(f"{config.model_type} models are not supported: {reason}")


class LayerSpec(NamedTuple):
    """How one layer attends."""

    number: int
    scale: float
    window: int | None
    softcap: float | None
    heads: int
    kv_heads: int
    head_size: int

    @property
    def options(self) -> dict[str, Any]:
        """The attention kernels' keywords."""
        return {"scale": self.scale, "window": self.window, "softcap": self.softcap}


Attend = Callable[[LayerSpec, Tensor, Tensor, Tensor], Tensor]  # q, k, v and the result are [rows, heads, head_size]


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """All that the steps need to know about a model."""

    device: torch.device
    dtype: torch.dtype
    weight_bytes: int
    vocab_size: int
    context_length: int
    long_above: int | None  # the length past which a sequence uses longrope's long factors
    layers: tuple[LayerSpec, ...]
    # [layers, half]: RoPE's frequencies, by whether the long factors are in use. All zero unless `moves_keys`.
    frequencies: Mapping[bool, np.ndarray]
    moves_keys: bool = False  # whether cached keys can be turned to another position
    max_step_rows: int | None = None  # the most prompt tokens in a step that the memory plan has room for
    streams_layers: bool = False
    free_rows: int = 0  # a step of up to so many rows takes no longer than streaming its layers does
    copies_weights: bool = False  # the plan has put copies on the host, which do not follow the caller's changes
    capturable: bool = False  # whether its steps can be CUDA graphs

    def uses_long_rope(self, length: int) -> bool:
        return self.long_above is not None and length > self.long_above
