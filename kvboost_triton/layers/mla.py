"""Runs multi-head latent attention (MLA) on the latent itself, so that no head's keys and values are ever made.

A head's key is `W_k @ latent`, so `q @ key` is `(q @ W_k) @ latent`. Likewise `W_v` is applied after the softmax.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kvboost_triton.kv.spec import Attend, LayerSpec
from kvboost_triton.lowrank import Pair

_NO_ADAPTERS = (lambda out, x: out,) * 2  # where no adapter changes the up-projection


def is_latent(module: Any) -> bool:
    """Return whether a module is MLA in the form that is handled here."""
    up = getattr(module, "kv_b_proj", None)
    if not (hasattr(module, "expand_kv") and isinstance(up, nn.Linear) and up.bias is None):
        return False
    return 0 < module.qk_rope_head_dim <= up.in_features and (module.qk_rope_head_dim + up.in_features) % 2 == 0


def keep_compressed(module: Any) -> bool:
    """Make an MLA module hand over its latent, and not keys and values. Return False for any other module."""
    if is_latent(module):
        module.expand_kv = _in_halves
    return is_latent(module)


def _in_halves(latent: Tensor, rope_part: Tensor) -> tuple[Tensor, ...]:
    """Return a token's one key in two halves, which are stored like any keys and values. RoPE's channels come first."""
    return torch.cat([rope_part, latent], dim=-1).chunk(2, dim=-1)


def _by_head(module: Any, outputs: Tensor) -> list[Tensor]:
    """Split the up-projection's outputs, on the first axis, into [heads, key channels] and [heads, value channels]."""
    sizes = [module.qk_nope_head_dim, module.v_head_dim]
    return list(outputs.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1))


def factors_by_head(module: Any, pairs: Sequence[Pair | None]) -> list[tuple[list[list[Pair | None]], list[int]]]:
    """Return the LoRA factors that act on each head's query, and those that act on its output, with their widths."""
    heads = module.kv_b_proj.out_features // (module.qk_nope_head_dim + module.v_head_dim)
    queries = list[list[Pair | None]]()
    outputs = list[list[Pair | None]]()
    for pair in pairs:
        keys, values = _by_head(module, pair[1].T) if pair else [None, None]
        queries += [[(keys[head], pair[0].T) if pair else None] for head in range(heads)]  # type: ignore[index]
        outputs += [[(pair[0], values[head].T) if pair else None] for head in range(heads)]  # type: ignore[index]
    return [(queries, [module.kv_b_proj.in_features]), (outputs, [module.v_head_dim])]


def attend(module: Any, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, attend_paged: Attend) -> Tensor:
    """Absorb `W_k` into the queries, attend over the latents, and apply `W_v`."""
    w_k, w_v = _by_head(module, module.kv_b_proj.weight)
    adapt_queries, adapt_outputs = vars(module).get("adapt", _NO_ADAPTERS)
    nope_part, rope_part = q.tensor_split([module.qk_nope_head_dim], dim=2)
    absorbed = adapt_queries(torch.bmm(nope_part.transpose(0, 1), w_k).transpose(0, 1), nope_part)
    latent_size = w_k.shape[2]
    out = attend_paged(layer._replace(latent=latent_size), torch.cat([rope_part, absorbed], dim=2), k, v)[
        ..., -latent_size:
    ]
    return adapt_outputs(torch.bmm(out.transpose(0, 1), w_v.mT).transpose(0, 1), out)
