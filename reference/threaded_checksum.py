"""The checksum in its faster form for a CPU: NumPy multiplies and adds in one pass, on all of PyTorch's threads."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost_triton.checksum_words import ROW_WORDS, as_words, multipliers
from kvboost_triton.reference import checksum as plain

PART_WORDS = 2048 * ROW_WORDS  # of one job
_OF_COLUMNS = multipliers(torch.arange(ROW_WORDS, device="cpu")).numpy()


def _row_sums(words: NDArray[Any]) -> NDArray[np.int64]:
    whole, rest = divmod(len(words), ROW_WORDS)
    sums = np.einsum("rc,c->r", words[: whole * ROW_WORDS].reshape(whole, ROW_WORDS), _OF_COLUMNS)
    return np.append(sums, words[-rest:] @ _OF_COLUMNS[:rest]) if rest else sums


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """Return an int64 for each tensor, which changes if any of its bytes changes or moves. All are on one device."""
    if not tensors[0].is_cpu:
        return plain.checksum(tensors)
    arrays = [np.from_dlpack(as_words(tensor)) for tensor in tensors]  # `numpy()` would forbid resizing them for good
    parts = [words[start : start + PART_WORDS] for words in arrays for start in range(0, len(words), PART_WORDS)]
    row_counts = [-(-len(words) // ROW_WORDS) for words in arrays]
    if sum(map(len, arrays)) <= PART_WORDS:
        row_sums = list(map(_row_sums, parts))
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            row_sums = list(threads.map(_row_sums, parts))
    of_rows = multipliers(ROW_WORDS + torch.arange(max(row_counts), device="cpu")).numpy()
    by_tensor = np.split(np.concatenate(row_sums), np.cumsum(row_counts)[:-1])
    return torch.from_numpy(np.array([sums @ of_rows[: len(sums)] for sums in by_tensor]))
