"""From a transformers model to a runner: place, survey, choose the kernels, fuse, and agree with the other ranks."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from kvboost_triton import device as devices
from kvboost_triton.backend import selfcheck
from kvboost_triton.backend.registry import Ops
from kvboost_triton.hf import foreign_code, module_tree, support
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.layers import moe, quantised_linear
from kvboost_triton.loading import (
    compaction,
    footprint,
    fusion,
    inspection,
    memory,
    merging,
    pretrained,
    sharding,
    sizing,
    status,
    warmup,
)
from kvboost_triton.loading.memory import MemoryPlan
from kvboost_triton.loading.placement import Placed
from kvboost_triton.loading.pretrained import Loaded
from kvboost_triton.loading.status import Status
from kvboost_triton.model.graphs import Limits
from kvboost_triton.model.runner import Runner
from kvboost_triton.model.tensor_parallel import Ranks
from kvboost_triton.options import EngineOptions

SizePool = Callable[[Placed, KVPool, EngineOptions], int]


class Prepared(NamedTuple):
    runner: Runner
    plan: MemoryPlan | None
    statuses: list[Status]


def prepare(
    loaded: Loaded, options: EngineOptions, role: str = "model", size_pool: SizePool = sizing.pool_pages
) -> Prepared:
    """Make a model ready, and log what is on. Ranks other than 0 do not return: they follow it, and exit with it."""
    placed = pretrained.adopt(loaded, options)
    model_type = loaded.model.config.model_type
    module, device, plan, shared = placed
    has_peft_layers = foreign_code.has_peft_layers(module)
    with devices.using(device), torch.autocast(device.type, enabled=False):
        with support.refusing_failures(module.config):
            model, spec = inspection.survey(module, device, embeds_on_host=bool(plan and plan.table_bytes))
            spec = inspection.with_frequencies(model, spec)
        shapes = inspection.kernel_shapes(module, spec, options)
        ops = selfcheck.choose(options.backend, device, shapes)
        merged = _speed_up_linears(placed, ops)
        with support.refusing_failures(module.config):
            fused = fusion.install(model, spec, ops, bool(plan and plan.streamed))
        if devices.has_own_memory(device):
            compaction.compact(module, device, shared)
        if has_peft_layers or not support.is_tested(module.config):
            original = loaded.checkpoint.unpacked_model() if loaded.checkpoint else module_tree.clone(loaded.model)
            with support.refusing_failures(module.config):
                inspection.check_untested(model, KVPool(spec, ops, options.block_size, 16), original, options.strict)
        if options.approximate_reuse and not (spec.moves_keys or spec.states):
            warnings.warn(
                "this model's keys cannot be re-rotated to another position, so only exact prefixes will be reused",
                stacklevel=2,
            )
        if options.context_length:
            if options.context_length > spec.context_length:
                raise ValueError(f"context_length is {options.context_length}, over the model's {spec.context_length}")
            spec = dataclasses.replace(spec, context_length=options.context_length)
        why_no_graphs = _why_no_graphs(placed, ops, options)
        spec = dataclasses.replace(_with_plan(spec, plan, options), capturable=why_no_graphs is None)

        # Other ranks would not know which page has which frame, and a draft model's pool is too small to gain.
        # A recurrent state's snapshot takes whole pages.
        has_window_pages = role == "model" and not (options.tensor_parallel or spec.states)
        pool = KVPool(
            spec, ops, options.block_size, options.kv_cache_bits, options.chunk_size if has_window_pages else 0
        )
        if spec.states and role == "model":
            pool.states.resize(sizing.max_states(placed, pool, options))
        elif spec.states:  # each sequence drafts in a spare slot
            pool.states.resize(
                max_states := sizing.max_states(placed, pool, options, sizing.DRAFT_POOL_SHARE),
                scratch_slots=max_states,
            )
        pages = size_pool(placed, pool, options)
        ranks = Ranks(device) if options.tensor_parallel else None
        if ranks:
            pages, moves_keys = ranks.least(pages, spec.moves_keys)
            spec = dataclasses.replace(spec, moves_keys=bool(moves_keys))
            sharding.connect(module, ranks)
        runner = Runner(spec, model, pool, Limits.of(options), shared, ranks)
        if ranks and ranks.rank:
            ranks.follow(runner)
            sys.exit(0)
        runner.resize(pages)
        if device.type == "cuda":
            why_no_graphs = warmup.warm_up(runner) or why_no_graphs
    statuses = [status.of_kernels(options, device, shapes), status.of_graphs(options, device, why_no_graphs)]
    statuses += [
        fused,
        merged,
        *status.of_weights(module, loaded.checkpoint),
        *status.of_experts(module, plan),
        *status.of_states(options, spec.state_bytes, pool.states.max_states),
    ]
    statuses.append(status.of_layers(options, plan, module.config.get_text_config().num_hidden_layers))
    status.announce(f"kvboost-triton: {model_type} {role} on {devices.describe(device)}", statuses)
    return Prepared(runner, plan, statuses)


def _speed_up_linears(placed: Placed, ops: Ops) -> Status:
    module, device, plan, shared = placed
    quantised_linear.use(module, ops, but=module.get_input_embeddings() if plan and plan.table_bytes else None)
    moe.use(module, ops)
    merged = merging.merge(module, device, shared, streams=bool(plan and plan.streamed))
    if device.type == "cpu" and module.dtype == torch.float32:
        merging.suit_to_cpu(module)
    return merged


def _why_no_graphs(placed: Placed, ops: Ops, options: EngineOptions) -> str | None:
    if not devices.has_graphs(placed.device):
        return "they need an NVIDIA card"
    cause = memory.graph_obstacle(placed.module, options, placed.plan)
    return cause or (None if ops.name == "triton" else "they need the Triton kernels")


def _with_plan(spec: ModelSpec, plan: MemoryPlan | None, options: EngineOptions) -> ModelSpec:
    """Copy what the scheduler needs of a memory plan into the spec."""
    if plan is None:
        return spec
    return dataclasses.replace(
        spec,
        max_step_rows=options.prefill_chunk_size or footprint.PLANNED_ROWS,
        streams_layers=bool(plan.streamed),
        free_rows=plan.free_rows,
        copies_weights=bool(plan.streamed or plan.table_bytes or plan.expert_slots),
    )
