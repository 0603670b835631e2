"""The checksum of tensors' bytes, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kvboost_triton.checksum_words import ROW_WORDS, as_words, multipliers

ROWS_AT_ONCE = 1024


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """Return an int64 for each tensor, which changes if any of its bytes changes or moves. All are on one device."""
    device = tensors[0].device
    of_columns = multipliers(torch.arange(ROW_WORDS, device=device))
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    for index, tensor in enumerate(tensors):
        for number, part in enumerate(as_words(tensor).split(ROWS_AT_ONCE * ROW_WORDS)):
            rows = torch.nn.functional.pad(part, (0, -len(part) % ROW_WORDS)).view(-1, ROW_WORDS)
            of_rows = multipliers(ROW_WORDS + number * ROWS_AT_ONCE + torch.arange(len(rows), device=device))
            sums[index] += ((rows * of_columns).sum(1) * of_rows).sum()
    return sums
