"""`install_flash_attention` runs a model's attention on our kernel, with no engine and transformers' own cache."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kvboost_triton import device as devices
from kvboost_triton.backend import registry, selfcheck
from kvboost_triton.backend.registry import Shape
from kvboost_triton.batch import PagedBatch
from kvboost_triton.hf import support
from kvboost_triton.hf.model_types import PLAIN
from kvboost_triton.kv.spec import UnsupportedModel

NAME = "kvboost_triton"
_PREVIOUS = "_attention_before_kvboost_triton"


def get_flash_attn_tier() -> str:
    """Return what attention runs on: "kvboost_cuda" (our kernel), "torch_flash" (SDPA on a GPU) or "vanilla"."""
    device = devices.resolve(None)
    if device.type != "cuda":
        return "vanilla"
    return "torch_flash" if registry.obstacle(device) else "kvboost_cuda"


def flash_attention_available() -> bool:
    return get_flash_attn_tier() != "vanilla"


def install_flash_attention(model: PreTrainedModel) -> int:
    """Route the model's attention through the kernel, wherever that can run. Return the number of layers."""
    support.check_config(model.config, strict=False)
    if model.config.model_type not in PLAIN or not getattr(model, "_supports_attention_backend", False):
        raise UnsupportedModel(model.config, "install_flash_attention takes only " + ", ".join(sorted(PLAIN)))
    if model.config._attn_implementation != NAME:
        setattr(model, _PREVIOUS, model.config._attn_implementation)
        model.config._attn_implementation = NAME
    return model.config.num_hidden_layers


def uninstall_flash_attention(model: PreTrainedModel) -> None:
    """Give the model back the attention that it had. Does nothing if none was installed."""
    if model.config._attn_implementation == NAME:
        model.config._attn_implementation = vars(model).pop(_PREVIOUS, "sdpa")


class _DenseLayout(NamedTuple):
    """A dense batch seen as pages of one token, with the padding left out of the page tables."""

    batch: PagedBatch
    live_rows: Tensor | None  # the rows that see any key; None if all do


# The layers of one forward pass share their masks, so its layouts are live_rows by the mask's identity.
_layouts: dict[tuple[Any, ...], tuple[weakref.ref[Tensor] | None, _DenseLayout | None]] = {}


def _layout_for(mask: Tensor | None, query: Tensor, key: Tensor, window: int | None) -> _DenseLayout | None:
    identity = (id(mask), query.shape, key.shape, key.device, window)
    source, layout = _layouts.get(identity, (None, None))
    is_known = layout is not None if source is None else source() is mask
    if not is_known:
        layout = _make_layout(mask, query, key, window)
        _layouts[identity] = (None if mask is None else weakref.ref(mask), layout)
    return layout


def _make_layout(mask: Tensor | None, query: Tensor, key: Tensor, window: int | None) -> _DenseLayout | None:
    """Lay a dense batch out as pages. Return None if the mask says more than causality, a window and padding can."""
    size, kv_heads, keys, _ = key.shape
    rows = query.shape[2]
    if mask is None:  # as SDPA has it: one query sees every key, and several begin at the first
        live = np.ones((size, keys), dtype=bool)
        positions = np.tile(np.arange(rows) if rows > 1 else [keys - 1], (size, 1))
    else:
        if mask.dtype != torch.bool or mask.shape[1:] != (1, rows, keys):
            return None
        seen = mask[:, 0].expand(size, -1, -1)
        used = seen.any(1)
        rank = used.cumsum(1, dtype=torch.int32)[:, None] - 1
        latest = torch.where(seen, rank, -1).amax(2, keepdim=True)
        if not torch.equal(seen, used[:, None] & (rank <= latest) & (rank > latest - (window or keys))):
            return None
        live = used.cpu().numpy()
        positions = latest[..., 0].cpu().numpy()
    live_rows = positions >= 0
    if not live_rows.any(1).all():
        return None
    upload = functools.partial(devices.upload, device=key.device)
    tables = [
        (index * kv_heads * keys + np.flatnonzero(mask_row)).astype(np.int32) for index, mask_row in enumerate(live)
    ]
    batch = PagedBatch.pack([row[row >= 0] for row in positions], tables, upload)
    return _DenseLayout(batch, None if live_rows.all() else upload(np.flatnonzero(live_rows)))


@functools.cache
def _ops(device: torch.device, shape: Shape) -> registry.Ops:
    return selfcheck.choose("triton" if registry.interpreting() else "auto", device, [shape])


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    size, heads, rows, head_size = query.shape
    kv_heads, keys = key.shape[1:3]
    window = options.get("sliding_window")
    softcap = options.get("softcap")
    scale = options.get("scaling") or head_size**-0.5
    training = options.get("dropout") or query.requires_grad or key.requires_grad or value.requires_grad
    causal = options.get("is_causal") is not False
    if module.layer_idx == 0:
        _layouts.clear()  # a mask may have been changed in place since the last pass
    if causal and not training and query.dtype == key.dtype == value.dtype != torch.float64:
        chosen = _ops(query.device, Shape(query.dtype, heads, kv_heads, head_size, 1, softcap))
        if chosen.name == "triton" and (layout := _layout_for(mask, query, key, window)):
            shape = ((size - 1) * kv_heads * keys + keys, 1, kv_heads, head_size)
            strides = (head_size, head_size, keys * head_size, 1)
            k, v = (part.contiguous().as_strided(shape, strides) for part in (key, value))
            q = query.transpose(1, 2).flatten(0, 1)
            with devices.using(query.device):
                queries = q if layout.live_rows is None else q[layout.live_rows]
                out, _ = chosen.paged_attention(
                    queries, k, v, layout.batch, scale=scale, window=window, softcap=softcap
                )
            if layout.live_rows is not None:
                out = out.new_zeros(q.shape).index_copy_(0, layout.live_rows, out)
            return out.unflatten(0, (size, rows)), None
    if not softcap:
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    # SDPA has no softcap.
    key, value = (part.repeat_interleave(heads // kv_heads, 1) for part in (key, value))
    scores = torch.tanh(query @ key.mT * (scale / softcap)).float() * softcap
    if mask is None:
        mask = torch.ones(rows, keys, dtype=torch.bool, device=key.device).tril(0 if causal and rows > 1 else keys)
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    weights = nn.functional.dropout(scores.softmax(-1), options.get("dropout", 0.0)).to(value.dtype)
    return (weights @ value).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, torch.compiler.disable(_attention))
# Without a mask function of its own, an attention function is never told about padding.
AttentionMaskInterface.register(NAME, sdpa_mask)
