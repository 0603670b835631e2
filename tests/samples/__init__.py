"""Caches stored in each released format, and the model that they belong to. A stored sample never changes."""

from pathlib import Path

import numpy as np
import torch

from kvboost_triton import KVBoost
from tests.support import families, tiny

FOLDER = Path(__file__).parent
TEXT = [1 + 37 * index % 251 for index in range(45)]
IDENTITIES = {
    "llama": "059c0e321af2433e",
    "gemma2": "c38967b20d48b5db",
    "qwen2": "fcff472e4a17ed63",
    "phi3": "ab0863ff2f07828e",
    "longrope": "9fc5d5927851bda5",
}


# Each with its bits. In layouts-v1, the first five are as the first release wrote them.
LAYOUTS = [
    ("gemma2", 8),
    ("gemma3", 16),
    ("cohere2", 8),
    ("gemma3n_text", 8),
    ("glm4_moe_lite", 16),
    ("gemma4_text", 8),
    ("deepseek_v2", 16),
    ("qwen3_5_text", 8),
    ("nemotron_h", 16),
]


def engine(folder, bits, kind="llama", **options):
    model = families.model(kind) if kind in families.ALL + families.RECURRENT else tiny.model(kind)
    with torch.no_grad():  # weights that no library's random numbers can change
        for number, (_, weight) in enumerate(sorted(model.named_parameters())):
            values = (np.arange(weight.numel()) + 1000 * number) ** 2 % 1009
            weight.copy_(torch.from_numpy((values - 504) / 1024).view(weight.shape))
    return KVBoost(
        model, tiny.TOKENIZER, chunk_size=32, num_blocks=16, disk_cache_dir=folder, kv_cache_bits=bits, **options
    )
