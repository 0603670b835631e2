"""A mixture of experts in plain PyTorch, one expert at a time."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

from kvboost_triton.moe import Activation, Experts, Stack
from kvboost_triton.reference.matmul import unpack_weights


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Turn an expert's first product into the input of its second."""
    kind, gate, alpha, limit, shift = activation
    up = None
    if gate == "first":
        x, up = x.chunk(2, -1)
    elif gate == "even":
        up = x[..., 1::2]
        x = x[..., ::2]
    if limit is not None:
        x = x.clamp(max=limit)
        up = None if up is None else up.clamp(-limit, limit)
    if kind == "silu":
        x = silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)
    elif kind == "relu2":
        x = relu(x).square()
    else:
        x = gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")
    return x if up is None else x * (up + shift)


def _product(x: Tensor, stack: Stack, bias: Tensor | None, order: Tensor | None, expert: int, place: int) -> Tensor:
    weight = stack[place] if isinstance(stack, Tensor) else unpack_weights(stack.apply(lambda part: part[place]))
    return linear(x if order is None else x[:, order[expert]], weight, None if bias is None else bias[expert])


def mix_experts(
    x: Tensor, chosen: Tensor, shares: Tensor | None, experts: Experts, live: Tensor | None = None
) -> Tensor:
    """Return for each row the sum of its chosen experts' outputs times their shares, and 0 where `live` < 0."""
    experts.check(x, chosen, shares, live)
    up, down, up_bias, down_bias, activation, up_order, down_order, places = experts
    chosen = chosen if live is None else chosen.where(live[:, None] >= 0, -1)
    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in chosen.unique().tolist():
        if 0 <= expert < experts.shape[0]:
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            place = expert if places is None else int(places[expert])
            inner = activate(_product(x[rows], up, up_bias, up_order, expert, place), activation)
            result = _product(inner, down, down_bias, down_order, expert, place)
            out.index_add_(0, rows, (result if shares is None else result * shares[rows, ranks, None]).to(out.dtype))
    return out.to(x.dtype)
