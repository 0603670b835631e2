"""From a transformers model to one that is ready for steps: placed, fused, tried and calibrated."""

from __future__ import annotations

import torch
from transformers import PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.model import fusion, linears, loading, rerotation, support, untested
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.options import EngineOptions


def prepare(model: PreTrainedModel, options: EngineOptions) -> PagedModel:
    placed = loading.adopt(model, options)
    with devices.using(placed.device), torch.autocast(placed.device.type, enabled=False):
        paged = PagedModel(placed, options)
        linears.install(paged)
        fusion.install(paged)
        if model.config.model_type not in support.TESTED:
            untested.admit(paged, model)
        rerotation.calibrate(paged)
    return paged
