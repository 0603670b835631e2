"""Caches stored in each released format, and the model that they belong to. A stored sample never changes."""

from pathlib import Path

import numpy as np
import torch

from kvboost_triton import KVBoost
from tests import tiny

FOLDER = Path(__file__).parent
TEXT = [1 + 37 * index % 251 for index in range(45)]


def engine(folder, bits, **options):
    model = tiny.model("llama")
    with torch.no_grad():  # weights that no library's random numbers can change
        for number, (_, weight) in enumerate(sorted(model.named_parameters())):
            values = (np.arange(weight.numel()) + 1000 * number) ** 2 % 1009
            weight.copy_(torch.from_numpy((values - 504) / 1024).view(weight.shape))
    return KVBoost(
        model, tiny.TOKENIZER, chunk_size=32, num_blocks=16, disk_cache_dir=folder, kv_cache_bits=bits, **options
    )
