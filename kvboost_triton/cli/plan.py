"""`kvboost-triton doctor --model`: what would be on for a model, its memory plan, and what the link would allow."""

from __future__ import annotations

import argparse
import copy

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton import ops
from kvboost_triton.cli import chosen
from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.loading import awq_checkpoint, fusion, memory_plan, merging, pretrained, status, survey
from kvboost_triton.loading.memory_plan import MemoryPlan
from kvboost_triton.loading.placement import HOST
from kvboost_triton.loading.status import Status
from kvboost_triton.model.forward import PackedModel
from kvboost_triton.options import EngineOptions

LINKS = {"PCIe 3.0 x16": 12e9, "PCIe 4.0 x16": 25e9, "PCIe 5.0 x16": 50e9}  # typical bytes a second


def run(arguments: argparse.Namespace) -> int:
    options = EngineOptions.parse(chosen(arguments, EngineOptions))
    device, model, plan = devices.resolve(options.device), pretrained.outline(arguments.model, options), None
    if options.streaming_config or devices.has_own_memory(device):
        free = 1 << 62 if options.streaming_config else devices.free_bytes(device)
        plan = memory_plan.make_plan(model, options, model.dtype.itemsize, free)
    print(f"{arguments.model}, through from_pretrained()")
    print(status.table(_statuses(model, options, device, plan)), end="\n\n")
    if plan:
        _print_plan(plan, options)
    else:
        print("There is no card here. To plan for one, give its free memory, as in --vram 8GB.")
    return 0


def _miniature(config: PreTrainedConfig) -> tuple[PackedModel, ModelSpec]:
    """A narrow random model with the same layers and head size, on which the trials for fusion can run."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    settings = text.to_dict()
    head_size = settings.get("head_dim") or text.hidden_size // text.num_attention_heads
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": head_size, "moe_intermediate_size": 8}
    sizes |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "intermediate_size_mlp"], 64)
    inner = [32] * text.num_hidden_layers if isinstance(settings.get("intermediate_size"), list) else 32
    text.update(sizes | {"intermediate_size": inner, "pad_token_id": 0})
    model = awq_checkpoint.build(config, torch.float32)
    return survey.survey(model, HOST)


def _statuses(
    model: PreTrainedModel, options: EngineOptions, device: torch.device, plan: MemoryPlan | None
) -> list[Status]:
    config, (miniature, spec) = model.config.get_text_config(), _miniature(model.config)
    real = {"dtype": model.dtype, "heads": config.num_attention_heads}
    if plan and not devices.has_own_memory(device):
        kernels = Status("kernels", "Triton, on a card of sm_80 or newer (there is none here to check them on)")
    else:
        kernels = status.of_kernels(
            options, device, [shape._replace(**real) for shape in survey.kernel_shapes(model, spec, options)]
        )
    why_no_graphs = (
        "they need the Triton kernels" if kernels.cause else memory_plan.graph_obstacle(model, options, plan)
    )
    return [
        kernels,
        status.of_graphs(options, device, why_no_graphs),
        fusion.install(miniature, spec, ops.load("torch")),
        merging.merge(model, HOST, (), bool(plan and plan.streamed)),
        *status.of_experts(model),
        status.of_layers(options, plan, config.num_hidden_layers),
    ]


def _print_plan(plan: MemoryPlan, options: EngineOptions) -> None:
    resident = plan.layers - len(plan.streamed)
    print(f"In {plan.budget / 2**30:.2f} GiB, {resident} of {plan.layers} layers resident (#), the others streamed (.)")
    print("".join("." if number in plan.streamed else "#" for number in range(plan.layers)), end="\n\n")
    on_host = {"streamed layers, on the host": plan.bytes_per_pass, "embedding, on the host": plan.table_bytes}
    for name, size in {**plan.parts, "in all, on the device": plan.device_bytes, **on_host}.items():
        note = f"  ({plan.pages * options.block_size} tokens)" if name == "KV pool" else ""
        print(f"  {name:<30}{size / 2**30:7.2f} GiB{note}")
    if plan.streamed:
        print(f"\nEach step moves {plan.bytes_per_pass / 1e9:.2f} GB, so the link allows one request at most:")
        for link, rate in LINKS.items():
            print(f"  {link} (about {rate / 1e9:.0f} GB/s)  {rate / plan.bytes_per_pass:7.2f} tokens/s")
