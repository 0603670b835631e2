"""The trial that a model of an untested architecture has to pass."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from transformers import PreTrainedModel

from kvboost_triton.loading.support import UnsupportedModel
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.model.step import Rows

# The largest difference allowed, as a share of the logits' spread.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
_LENGTH = 12


@torch.inference_mode()
def admit(paged: PagedModel, original: PreTrainedModel) -> None:
    """Compare two packed steps of two sequences with the model's own forward pass."""
    tokens = np.random.default_rng(0).integers(paged.vocab_size, size=(2, _LENGTH), dtype=np.int32)
    pages = np.arange(2 * -(-_LENGTH // paged.page_size)).reshape(2, -1)
    paged.allocate(pages.size)
    for positions in np.split(np.arange(_LENGTH, dtype=np.int32), [_LENGTH - 2]):
        parts = [
            Rows(own[positions], positions, table.tolist(), True) for own, table in zip(tokens, pages, strict=True)
        ]
        ours = paged.step(parts).logits.float().cpu()
    paged.allocate(0)

    was_training = original.training
    try:
        theirs = original.eval()(torch.from_numpy(tokens).long().to(original.device), use_cache=False).logits
    finally:
        original.train(was_training)
    theirs = theirs[:, -1].float().cpu()
    if not (ours - theirs).std() <= max(_TOLERANCE[paged.dtype], _TOLERANCE.get(original.dtype, 0)) * theirs.std():
        raise UnsupportedModel(original.config, "on paged attention its logits differ from its own forward pass")
    warnings.warn(
        f"{original.config.model_type} is not a tested architecture. It passed a short trial; "
        "compare some real outputs with transformers' before relying on it",
        stacklevel=2,
    )
