"""The input of `kernels.checksum`: a tensor's bytes as 32-bit words, and the multipliers of those words."""

from __future__ import annotations

import torch
from torch import Tensor

ROW_WORDS = 1024
MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # odd, and well mixed


def as_words(tensor: Tensor, alignment: int = 4) -> Tensor:
    """Return a tensor's bytes as int32, in the order of its memory. It is copied only if it has gaps or odd bytes."""
    tensor = tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    data = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    if len(data) % 4 or data.storage_offset() % 4 or data.data_ptr() % alignment or not len(data):
        data = torch.cat([data, data.new_zeros(-len(data) % 4 if len(data) else 4)])
    return data.view(torch.int32)


def multipliers(places: Tensor) -> Tensor:
    """Return an odd, pseudo-random int64 for each int64 place."""
    mixed = places + 1
    for mixer in MIXERS:
        mixed = mixed * mixer
        mixed = mixed ^ (mixed >> 32)
    return mixed | 1
