"""Which layers stay on the device, and which are streamed, within a budget of bytes. It needs only shapes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvboost_triton import w4
from kvboost_triton.kv import staging
from kvboost_triton.kv.states import slot_count
from kvboost_triton.layers import experts, latent, offload, recurrent
from kvboost_triton.layers.decoder import decoder_of
from kvboost_triton.layers.packed import PackedWeights
from kvboost_triton.layers.streaming import SLOTS, aligned
from kvboost_triton.loading import support
from kvboost_triton.model import graphs
from kvboost_triton.moe import MOST_SLOTS
from kvboost_triton.options import EngineOptions, StreamingConfig

POOL_TOKENS = 4096  # unless num_blocks is given. A longer context overflows to the host.
LEAST_POOL_TOKENS = 1024  # where no more than that lets every layer stay
PLANNED_ROWS = 8192  # in a step, where prefill_chunk_size sets no limit
WORKSPACE_BYTES = 256 << 20  # for cuBLAS, compiled kernels, and gaps in the allocator's memory
# For the graphs' stream, which cuBLAS gives a workspace too, and an allowance for the driver's copy of each launch.
GRAPH_BYTES, GRAPH_LAYER_BYTES = 32 << 20, 2 << 20
# A pass costs the longer of its copies and its arithmetic. 50 TFLOP/s over 12.5 GB/s is a typical gaming card.
FLOPS_PER_LINK_BYTE = 4000


class HostExperts(NamedTuple):
    """The sizes of a model's experts, as they would be kept on the host."""

    per_layer: int = 0
    records: tuple[int, ...] = ()  # the bytes of one expert, for each layer that has any
    weights: int = 0  # in all of them

    @property
    def total(self) -> int:
        return self.per_layer * len(self.records)

    @property
    def bytes(self) -> int:
        return self.per_layer * sum(self.records)


class MemoryPlan(NamedTuple):
    budget: int
    layers: int
    streamed: tuple[int, ...]
    parts: dict[str, int]  # the bytes on the device, by what they are for
    pages: int
    table_bytes: int  # of the embedding, where that stays on the host
    bytes_per_pass: int  # of streamed layers, or of the experts that one token chooses
    free_rows: int  # a step of up to so many rows takes no longer than the copies do
    graphs: bool  # whether it has room for them
    short: bool = False  # whether the budget has cost it a layer, the embedding, pages or graphs
    seats: int = 1  # the requests that have room for a recurrent state
    expert_slots: int = 0  # where the experts live on the host
    host_experts: HostExperts = HostExperts()

    @property
    def device_bytes(self) -> int:
        return sum(self.parts.values())


def tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _bytes(module: nn.Module, dtype: torch.dtype, itemsize: int) -> int:
    """The size of a module's tensors, once those of `dtype` are cast to `itemsize` bytes."""
    return sum(_size(tensor, dtype, itemsize) for tensor in tensors(module))


def _size(tensor: Tensor, dtype: torch.dtype, itemsize: int, parts: int = 1) -> int:
    return aligned(tensor.numel() // parts * (itemsize if tensor.dtype == dtype else tensor.itemsize))


def layers_of(model: PreTrainedModel) -> nn.ModuleList | None:
    layers = getattr(decoder_of(model), "layers", None)
    return layers if isinstance(layers, nn.ModuleList) else None


def is_tied(model: PreTrainedModel) -> bool:
    """Whether the head uses the embedding's table, which then has to be on the device."""
    head = model.get_output_embeddings()
    return head is not None and not set(tensors(head)).isdisjoint(tensors(model.get_input_embeddings()))


def _weight_count(module: nn.Module) -> int:
    packed = (math.prod(one.weights.shape) for one in module.modules() if isinstance(one, PackedWeights))
    return sum(packed) + sum(weight.numel() for weight in module.parameters())


def _host_experts(model: PreTrainedModel, itemsize: int) -> HostExperts:
    modules = experts.modules_of(model)
    layers = [] if experts.obstacle(model) else [[part for *_, part in offload.stacked(one)] for one in modules]
    if len({len(parts[0]) for parts in layers}) != 1:
        return HostExperts()
    records = (sum(_size(part, model.dtype, itemsize, len(part)) for part in parts) for parts in layers)
    return HostExperts(len(layers[0][0]), tuple(records), sum(map(_weight_count, modules)))


def _row_bytes(config: PreTrainedConfig, itemsize: int) -> int:
    """A bound on what a step holds at once for each row: the MLP's three products, and the norms in fp32."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    inner = max(inner) if isinstance(inner, list) else inner
    if chosen := experts.chosen_per_token(config):
        inner = max(inner, chosen * ((getattr(config, "moe_intermediate_size", None) or inner) + config.hidden_size))
    if getattr(config, "use_double_wide_mlp", False):
        inner *= 2
    inner = max(inner, config.num_attention_heads * (getattr(config, "kv_lora_rank", None) or 0))  # MLA's queries
    inner += config.num_hidden_layers * (getattr(config, "hidden_size_per_layer_input", None) or 0)
    return 4 * inner * itemsize + 24 * config.hidden_size


def kv_width(layer: nn.Module, config: PreTrainedConfig) -> int:
    """How many numbers a decoder layer stores for each token."""
    modules: list[Any] = list(layer.modules())
    for module in modules:
        if latent.is_latent(module):
            return module.kv_b_proj.in_features + module.qk_rope_head_dim
        if getattr(module, "is_kv_shared_layer", False):
            return 0
        if hasattr(getattr(module, "k_proj", None), "out_features"):
            return 2 * module.k_proj.out_features
    if not support.ATTENDING.issuperset(getattr(config, "layer_types", None) or ()):
        return 0  # it is one of those that do not attend
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * head_size * (getattr(config, "num_key_value_heads", None) or config.num_attention_heads)


def state_bytes(model: PreTrainedModel) -> int:
    """The size of one sequence's recurrent state."""
    return 4 * sum(map(recurrent.state_floats, layers_of(model) or ()))


def activation_bytes(model: PreTrainedModel, options: EngineOptions, itemsize: int) -> int:
    """A bound on what an eager step and its sampling hold at once."""
    config = model.config.get_text_config()
    rows = options.prefill_chunk_size or PLANNED_ROWS
    return rows * _row_bytes(config, itemsize) + options.max_batch_size * config.vocab_size * 24


def graph_bytes(model: PreTrainedModel, options: EngineOptions, itemsize: int) -> int:
    """A bound on what the graphs keep for good. Their pool holds twice the largest step, as sizes do not pack well."""
    config = model.config.get_text_config()
    logits = graphs.Limits.of(options).padded_logits * config.vocab_size * itemsize
    pool = 2 * (graphs.MOST_ROWS * _row_bytes(config, itemsize) + logits)
    return pool + logits + GRAPH_BYTES + GRAPH_LAYER_BYTES * config.num_hidden_layers


def make_plan(model: PreTrainedModel, options: EngineOptions, itemsize: int, free: int) -> MemoryPlan:
    """Fit a model to the budget, giving up in turn the embedding, most of the pool, experts, graphs and layers.

    What is left over goes to the experts' slots and the pool.
    """
    asked, config = options.streaming_config or StreamingConfig(), model.config.get_text_config()
    budget, layers = min(asked.vram_budget_bytes or free, free), layers_of(model)
    if layers is None:
        raise ValueError(f"{config.model_type} models cannot be streamed: their decoder has no list of layers")
    sizes = [_bytes(layer, model.dtype, itemsize) for layer in layers]
    stays = is_tied(model) or config.model_type.startswith(("gemma3n", "gemma4"))  # which use the table themselves
    table = 0 if stays else _bytes(model.get_input_embeddings(), model.dtype, itemsize)
    others = _bytes(model, model.dtype, itemsize) - sum(sizes) - table
    page_bytes = options.block_size * sum(kv_width(layer, config) for layer in layers) * itemsize
    context = options.context_length or config.max_position_embeddings
    pages = options.num_blocks or -(-min(POOL_TOKENS, context) // options.block_size)
    scratch = 2 * staging.BUFFER_BYTES + 3 * w4.SCRATCH_WEIGHTS * itemsize + WORKSPACE_BYTES
    weights, state, capturable = _weight_count(layers), state_bytes(model), graphs.obstacle(model, options) is None
    away, chosen = _host_experts(model, itemsize), experts.chosen_per_token(config)

    def plan(
        streamed: tuple[int, ...],
        pages: int = pages,
        on_host: int = table,
        captures: bool = False,
        seats: int = 1,
        slots: int = 0,
    ) -> MemoryPlan:
        moved = away.bytes if slots else sum(sizes[number] for number in streamed)
        parts = {
            "resident layers": sum(sizes) - moved,
            "slots for streamed layers": SLOTS * max((sizes[number] for number in streamed), default=0),
            **({"slots for experts": slots * max(away.records)} if slots else {}),
            "head and other weights": others + table - on_host,
            "KV pool": pages * page_bytes,
            **({"recurrent states": slot_count(seats) * state} if state else {}),
            "activations": activation_bytes(model, options, itemsize),
            "CUDA graphs": graph_bytes(model, options, itemsize) if captures else 0,
            "buffers and workspace": scratch,
        }
        unused = away.weights - away.weights * chosen // away.per_layer if slots else 0  # by any one row
        free_rows = FLOPS_PER_LINK_BYTE * moved // (2 * (weights - unused))
        moved = chosen * sum(away.records) if slots else moved
        return MemoryPlan(
            budget, len(layers), streamed, parts, pages, on_host, moved, free_rows, captures, False, seats, slots, away
        )

    few = options.num_blocks or min(pages, -(-LEAST_POOL_TOKENS // options.block_size))
    plans = [plan((), pages, 0, capturable), plan((), pages, table, capturable), plan((), few, table, capturable)]
    for captures in dict.fromkeys([capturable, False]):
        plans += [] if captures else [plan((), few)]
        plans += [plan((), size, table, captures, slots=away.per_layer) for size in (pages, few) if away.total]
    fitted = asked.keep_first_k is None and asked.keep_last_k is None
    if fitted:  # evenly spread, so that the link always has a layer to copy while a resident one computes
        counts = range(1, len(layers) + 1)
        plans += [plan(tuple(index * len(layers) // count for index in range(count))) for count in counts]
    elif streamed := tuple(range(asked.keep_first_k or 0, len(layers) - (asked.keep_last_k or 0))):
        plans = [plan(streamed)]
    best = next((candidate for candidate in plans if candidate.device_bytes <= budget), None)
    if best is None:
        least = min(candidate.device_bytes for candidate in plans)
        what = (
            f"the budget of {budget} bytes" if budget == asked.vram_budget_bytes else f"the free memory, {free} bytes,"
        )
        knobs = ("" if fitted else "keep_first_k, keep_last_k, ") + "prefill_chunk_size, num_blocks or max_batch_size"
        raise ValueError(
            f"{what} is too small: this model needs at least {least} ({least / 2**30:.2f} GiB) on the device. "
            f"A smaller {knobs} lowers that"
        )
    short = best is not plans[0]
    if state:  # up to half of what is left goes to more requests at once, but less where it could hold experts
        room = (budget - best.device_bytes) // (8 if best.expert_slots else 2)
        seats = min(options.max_batch_size, 1 + room // (2 * state))
        best = plan(best.streamed, best.pages, best.table_bytes, best.graphs, seats, best.expert_slots)
    if best.expert_slots:  # a context past the pool would share the link with them, so the pool gets a tenth
        more = 0 if options.num_blocks else (budget - best.device_bytes) // 10 // page_bytes
        best = plan((), best.pages + more, best.table_bytes, best.graphs, best.seats, best.expert_slots)
        slots = min(best.expert_slots + (budget - best.device_bytes) // max(away.records), away.total, MOST_SLOTS)
        best = plan((), best.pages, best.table_bytes, best.graphs, best.seats, slots)
    if not options.num_blocks:  # where memory is short the pool gets all that is left, and otherwise its share
        more = (budget - best.device_bytes) // page_bytes // (1 if short else 2)
        if (share := options.gpu_memory_utilization) and not short:
            more = max(0, min(budget, int(share * free)) - best.device_bytes) // page_bytes
        most = options.max_batch_size * -(-context // options.block_size)
        best = plan(
            best.streamed, min(best.pages + more, most), best.table_bytes, best.graphs, best.seats, best.expert_slots
        )
    return best._replace(short=short)


def graph_obstacle(model: PreTrainedModel, options: EngineOptions, plan: MemoryPlan | None) -> str | None:
    """Why a model on the Triton kernels runs without graphs; None if it has them."""
    if (cause := graphs.obstacle(model, options)) or plan is None or plan.graphs:
        return cause
    if plan.streamed:
        return "streamed layers are scheduled from the host"
    return "there is no memory for them; a smaller prefill_chunk_size or max_batch_size leaves more"
