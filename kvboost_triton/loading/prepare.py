"""From a transformers model to one that is ready for steps: placed, fused, tried and calibrated."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from kvboost_triton import device as devices
from kvboost_triton import ops
from kvboost_triton.layers import linear as linears
from kvboost_triton.loading import fusion, pretrained, rerotation, status, support, untested
from kvboost_triton.loading.memory_plan import Plan
from kvboost_triton.loading.pretrained import Loaded
from kvboost_triton.loading.status import Status
from kvboost_triton.model.paged import PagedModel
from kvboost_triton.model.ranks import place_in_job
from kvboost_triton.options import EngineOptions
from kvboost_triton.selfcheck import Shape


def prepare(loaded: Loaded, options: EngineOptions, role: str = "model") -> PagedModel:
    """Make a model ready, and log what is on."""
    placed, config = pretrained.adopt(loaded, options), loaded.model.config
    device = placed.device
    with devices.using(device), torch.autocast(device.type, enabled=False):
        paged = PagedModel(placed, options)
        merged = linears.merge(paged.module, device, paged.shared, paged.streamer is not None)
        if device.type == "cpu" and paged.dtype == torch.float32:
            linears.suit_to_cpu(paged.module)
        fused = fusion.install(paged)
        if config.model_type not in support.TESTED:
            untested.admit(paged, loaded.model)
        rerotation.calibrate(paged)
    paged.statuses = [kernel_status(options, device, paged.shapes), graph_status(options, device, paged.why_no_graphs)]
    paged.statuses += [fused, merged, layer_status(options, paged.plan, len(paged.layers))]
    if not (options.tensor_parallel and place_in_job()[0]):
        status.announce(f"kvboost-triton: {config.model_type} {role} on {devices.describe(device)}", paged.statuses)
    return paged


def kernel_status(options: EngineOptions, device: torch.device, shapes: Iterable[Shape]) -> Status:
    cause = ops.why_not_kernels(options.backend, device, shapes)
    state = "plain PyTorch" if cause else "Triton, in its interpreter" if ops.interpreting() else "Triton"
    return Status("kernels", state, cause, options.backend == "torch" or device.type != "cuda")


def graph_status(options: EngineOptions, device: torch.device, cause: str | None) -> Status:
    asked = not options.cuda_graphs or options.backend == "torch"
    return Status("CUDA graphs", "off" if cause else "on", cause, asked or not devices.has_graphs(device))


def layer_status(options: EngineOptions, plan: Plan | None, layers: int) -> Status:
    state, causes = f"{layers - len(plan.streamed if plan else ())} of {layers}", []
    if plan and plan.streamed:
        causes.append(f"{plan.bytes_per_pass / 1e9:.1f} GB cross the PCIe link in every step")
    if plan and plan.table_bytes:
        causes.append("the embedding is on the host")
    if plan and causes:
        reason = (
            f"the model does not fit {plan.budget / 2**30:.1f} GiB"
            if plan.short
            else "streaming_config names the layers to keep"
        )
        return Status("resident layers", state, f"{reason}, so {' and '.join(causes)}", bool(options.streaming_config))
    return Status("resident layers", state)
