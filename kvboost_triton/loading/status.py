"""What makes an engine fast, whether each part is on, and why not."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.backend import registry, selfcheck
from kvboost_triton.backend.registry import Shape
from kvboost_triton.checkpoints.reader import Checkpoint
from kvboost_triton.layers import moe
from kvboost_triton.layers.quantised_linear import PackedWeights
from kvboost_triton.loading.memory import POOL_TOKENS, MemoryPlan
from kvboost_triton.options import EngineOptions


class Status(NamedTuple):
    feature: str
    state: str
    cause: str | None = None  # of whatever is off
    expected: bool = False  # the caller has asked for that, or has no card


def of_kernels(options: EngineOptions, device: torch.device, shapes: Iterable[Shape]) -> Status:
    cause = selfcheck.why_not_kernels(options.backend, device, shapes)
    state = "plain PyTorch" if cause else "Triton, in its interpreter" if registry.interpreting() else "Triton"
    if not cause and (path := importlib.import_module("kvboost_triton.kernels.tuned").source(device)):
        state += f", with the tiles in {path}"
    return Status("kernels", state, cause, options.backend == "torch" or device.type != "cuda")


def of_graphs(options: EngineOptions, device: torch.device, cause: str | None) -> Status:
    asked = not options.cuda_graphs or options.backend == "torch"
    return Status("CUDA graphs", "off" if cause else "on", cause, asked or not devices.has_graphs(device))


def of_weights(model: PreTrainedModel, checkpoint: Checkpoint | None = None) -> list[Status]:
    """A row for a quantised model."""
    layouts = sorted({module.layout for module in model.modules() if isinstance(module, PackedWeights)})
    state = f"packed as {', '.join(layouts)}" if layouts else "unpacked"
    if checkpoint and checkpoint.has_activation_scales:
        state += "; the scales for activations and KV are not used"
    causes = [f"{count} unpacked, as {cause}" for cause, count in (checkpoint.unpacked.items() if checkpoint else ())]
    return [Status("quantised weights", state, "; ".join(causes))] if layouts or causes else []


def of_experts(model: PreTrainedModel, plan: MemoryPlan | None = None) -> list[Status]:
    """A row for a model with experts, and none for a dense one."""
    if cause := moe.obstacle(model):
        return [Status("experts", "transformers' own", cause)]
    state = f"{(count := len(moe.modules_of(model)))} layers grouped"
    cached = ""
    if plan and plan.expert_slots:
        cached = f", with slots for {plan.expert_slots} of {plan.host_experts.total}"
    return [Status("experts", state + cached)] if count else []


def of_states(options: EngineOptions, state_bytes: int, max_states: int) -> list[Status]:
    """A row for a model with recurrent layers."""
    state = f"{state_bytes / 2**20:.3g} MiB each, for {max_states} of {options.max_batch_size} requests at once"
    cause = "moved text is off for such models, so only prefixes are reused"
    return (
        [Status("recurrent states", state, cause, options.exact_only or not options.approximate_reuse)]
        if state_bytes
        else []
    )


def of_layers(options: EngineOptions, plan: MemoryPlan | None, layers: int) -> Status:
    state = f"{layers - len(plan.streamed if plan else ())} of {layers}"
    causes = []
    if plan and plan.streamed:
        causes.append(f"{plan.bytes_per_pass / 1e9:.1f} GB cross the PCIe link in every step")
    if plan and plan.expert_slots:
        causes.append(f"the experts are on the host, from where a token takes up to {plan.bytes_per_pass / 1e9:.2f} GB")
    if plan and plan.table_bytes:
        causes.append("the embedding is on the host")
    if plan and plan.short and not options.num_blocks and (tokens := plan.pages * options.block_size) < POOL_TOKENS:
        causes.append(f"a context past {tokens} tokens runs from the host, without graphs")
    if plan and causes:
        reason = (
            f"the model does not fit {plan.budget / 2**30:.1f} GiB"
            if plan.short
            else "streaming_config names the layers to keep"
        )
        return Status("resident layers", state, f"{reason}, so {' and '.join(causes)}", bool(options.streaming_config))
    return Status("resident layers", state)


def table(statuses: Sequence[Status]) -> str:
    return "\n".join(f"  {feature:<20}{state}{f': {cause}' if cause else ''}" for feature, state, cause, _ in statuses)


def announce(title: str, statuses: Sequence[Status]) -> None:
    """Log the table: as a warning if the engine is slower than its caller has reason to expect."""
    slower = any(status.cause and not status.expected for status in statuses)
    logging.getLogger("kvboost_triton").log(logging.WARNING if slower else logging.INFO, f"{title}\n{table(statuses)}")
