"""Puts each weight of the engine's own copy of a model where it will live: on the device, or on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from kvboost_triton import device as devices
from kvboost_triton.checkpoints.reader import HOST, Checkpoint
from kvboost_triton.hf import files
from kvboost_triton.layers import expert_offload, moe
from kvboost_triton.layers.parts import layers_of
from kvboost_triton.layers.streaming import SLOTS, Streamer
from kvboost_triton.loading import memory
from kvboost_triton.loading.memory import MemoryPlan
from kvboost_triton.options import EngineOptions


class Placed(NamedTuple):
    module: PreTrainedModel
    device: torch.device
    plan: MemoryPlan | None = None  # set where memory is short, or was budgeted
    shared: tuple[Tensor, ...] = ()  # the tensors that are still the caller's too


def _is_there(model: PreTrainedModel, device: torch.device) -> bool:
    return all(weight.device == device for weight in model.parameters())


def _plan(
    model: PreTrainedModel, options: EngineOptions, device: torch.device, dtype: torch.dtype
) -> MemoryPlan | None:
    free = devices.free_bytes(device)
    if options.streaming_config:
        return memory.make_plan(model, options, dtype.itemsize, free)
    if (
        options.tensor_parallel
        or not devices.has_own_memory(device)
        or _is_there(model, device)
        or layers_of(model) is None
    ):
        return None
    plan = memory.make_plan(model, options, dtype.itemsize, free)
    return plan if plan.short or plan.device_bytes >= 0.9 * free else None


def place(
    model: PreTrainedModel, options: EngineOptions, device: torch.device, dtype: torch.dtype, source: Checkpoint | None
) -> Placed:
    """Move, cast or stream each weight, reading it from `source` if there is one. Those in place are left alone."""
    plan = _plan(model, options, device, dtype)
    old_dtype = model.dtype
    streamer = Streamer(plan.parts["slots for streamed layers"] // SLOTS, device) if plan and plan.streamed else None
    names = {module: name for name, module in model.named_modules()}
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tables = [(head._parameters, embedding._parameters), (head._buffers, embedding._buffers)] if head else []
    tied = [
        (ours, theirs, name) for ours, theirs in tables for name in ours if ours[name] is theirs.get(name) is not None
    ]

    def move(module: nn.Module, target: torch.device | None) -> None:
        """Move a module's tensors, and not its children's. Buffers keep their dtype, as inv_freq must."""
        if source:
            source.fill(module, names[module], target or device)  # a card repacks far faster than the host
        for name, weight in module._parameters.items():
            if weight is not None:
                moved: Tensor = weight.to(target or weight.device, dtype if weight.dtype == old_dtype else None)
                module._parameters[name] = weight if moved is weight else nn.Parameter(moved.detach(), False)
        for name, buffer in module._buffers.items():
            module._buffers[name] = buffer if buffer is None or target is None else buffer.to(target)
        for tensor in (*module._parameters.values(), *module._buffers.values()) if target else ():
            if tensor is not None:
                files.unmap(tensor)

    layers = list(layers_of(model) or ())
    inside = {module for layer in layers for module in layer.modules()}
    for ours, _, name in tied:
        ours[name] = None
    for module in names:
        if module not in inside:
            move(module, HOST if module is embedding and plan and plan.table_bytes else device)
    for ours, theirs, name in tied:
        ours[name] = theirs[name]

    offloaded = list[tuple[nn.Module, Tensor]]()
    for number, layer in enumerate(tqdm(layers, desc="Loading layers") if source else layers):
        streamed = plan and number in plan.streamed
        away = moe.modules_of(layer) if plan and plan.expert_slots else []
        parts = {part for module in away for part in module.modules()}
        for module in layer.modules():
            move(module, None if streamed or module in parts else device)
        for module in away:
            offloaded.append((module, expert_offload.to_host(module, device)))
            _keep_the_rest(module, device)
        if streamer and streamed:
            streamer.adopt(layer)
    if source or streamer:
        devices.release_cached(device)
    if plan and offloaded:
        expert_offload.connect(offloaded, plan.expert_slots, device)
    return Placed(model, device, plan)


def _keep_the_rest(module: nn.Module, device: torch.device) -> None:
    """Move to the device what offloaded experts have beside their records."""
    on_host = {tensor for *_, tensor in expert_offload.stacked(module)}
    tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    for table in tables:
        table |= {
            name: tensor.to(device) for name, tensor in table.items() if tensor is not None and tensor not in on_host
        }
