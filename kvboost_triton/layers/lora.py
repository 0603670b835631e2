"""LoRA adapters, as hooks on the model's linear layers.

A hook adds to a layer's output and needs nothing of its weights, so it works over 4-bit, streamed and merged layers.
"""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


@dataclasses.dataclass(eq=False)
class Adapter:
    digest: str  # of all that it does to the model, which goes into the cache's root hash
    factors: dict[str, tuple[Tensor, Tensor]]  # by module: [inputs, rank], and [rank, outputs] with the scale in it

    def attach(self, model: nn.Module) -> list[RemovableHandle]:
        return [
            model.get_submodule(name).register_forward_hook(functools.partial(_add, *pair))
            for name, pair in self.factors.items()
        ]


def _add(down: Tensor, up: Tensor, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    rows = args[0].reshape(-1, len(down))
    return torch.addmm(output.reshape(-1, up.shape[1]), rows @ down, up).view(output.shape)
