"""Finds, by trial, the frequencies by which each layer's keys turn with their position."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from torch import Tensor

from kvboost_triton.layers import attention as hook
from kvboost_triton.layers import rope
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.reference.gather import rotate
from kvboost_triton.rotation import Frequencies

# The largest error allowed, as a share of the keys' norm: a few roundings in that type.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_TOKENS = 3


def calibrate(paged: PagedModel) -> None:
    """Let the model move keys, if a shift in position turns every layer's keys and leaves its values alone."""
    found = {}
    for long_rope in paged.frequencies:
        layers = _measure(paged, long_rope)
        if isinstance(layers, int):
            warnings.warn(
                f"the keys of layer {layers} cannot be re-rotated to another position, "
                "so only exact prefixes will be reused",
                stacklevel=2,
            )
            return
        found[long_rope] = Frequencies(layers, paged.upload)
    paged.frequencies, paged.moves_keys = found, True


def _measure(paged: PagedModel, long_rope: bool) -> list[np.ndarray] | int:
    """Each layer's frequencies, or the number of the first layer that none of the model's own fit."""
    shifts = np.minimum([0, 1, 37, 1000], paged.context_length - 1).astype(np.int32).repeat(_TOKENS)
    tokens = np.resize(np.arange(1, _TOKENS + 1, dtype=np.int32) * (paged.vocab_size // (_TOKENS + 1)), len(shifts))
    seen: list[Tensor] = []

    def record(layer: hook.Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        seen.append(torch.stack([k, v]).cpu().double())
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)  # each token sees only itself

    paged.trial(record, tokens, shifts, long_rope)
    candidates = [own for own in rope.frequencies(paged.module, long_rope) if len(own) == paged.half]
    candidates.append(np.zeros(paged.half))
    turns = [Frequencies([own]).rotation(torch.from_numpy(shifts)).turns[:, 0] for own in candidates]
    layers = []
    for number, kv in enumerate(seen):
        keys, values = kv[:, :_TOKENS].repeat(1, len(shifts) // _TOKENS, 1, 1)
        errors = [float((rotate(keys, own) - kv[0]).norm()) for own in turns]
        limits = _TOLERANCE[paged.dtype] * kv.flatten(1).norm(dim=1)
        if not (min(errors) <= limits[0] and (values - kv[1]).norm() <= limits[1]):
            return number
        layers.append(candidates[int(np.argmin(errors))])
    return layers
