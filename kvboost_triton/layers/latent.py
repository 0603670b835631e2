"""Multi-head latent attention (MLA) on the latent itself, so that no head's keys and values are ever made.

A head's key is `W_k @ latent`, so `q @ key` is `(q @ W_k) @ latent`. Likewise `W_v` is applied after the softmax.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from kvboost_triton.kv.spec import Attend, LayerSpec


def is_latent(module: Any) -> bool:
    """Whether a module is MLA in the form that is handled here."""
    up = getattr(module, "kv_b_proj", None)
    if not (hasattr(module, "expand_kv") and isinstance(up, nn.Linear) and up.bias is None):
        return False
    return 0 < module.qk_rope_head_dim <= up.in_features and (module.qk_rope_head_dim + up.in_features) % 2 == 0


def keep_compressed(module: Any) -> bool:
    """Make an MLA module hand over its latent, and not keys and values. False for any other module."""
    if is_latent(module):
        module.expand_kv = _in_halves
    return is_latent(module)


def _in_halves(latent: Tensor, turned: Tensor) -> tuple[Tensor, ...]:
    """A token's one key, cut in two so that it is stored as any keys and values are. RoPE's channels come first."""
    return torch.cat([turned, latent], dim=-1).chunk(2, dim=-1)


def up_projection(module: Any) -> Tensor:
    """[heads, a key's unturned channels and a value's, latent]"""
    up = module.kv_b_proj
    weight = up.weight
    if up._forward_hooks:  # an adapter adds to its output
        weight = up(torch.eye(up.in_features, dtype=weight.dtype, device=weight.device)).T
    return weight.unflatten(0, (-1, module.qk_nope_head_dim + module.v_head_dim))


def attend(module: Any, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, attend_paged: Attend) -> Tensor:
    unturned, up = module.qk_nope_head_dim, up_projection(module)
    absorbed = torch.bmm(q[..., :unturned].transpose(0, 1), up[:, :unturned]).transpose(0, 1)
    out = attend_paged(layer._replace(latent=up.shape[2]), torch.cat([q[..., unturned:], absorbed], dim=2), k, v)
    return torch.bmm(out[..., -up.shape[2] :].transpose(0, 1), up[:, unturned:].mT).transpose(0, 1)
