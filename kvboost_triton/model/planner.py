"""Which layers stay on the device, and which are streamed, within a budget of bytes. It needs only shapes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from kvboost_triton import w4
from kvboost_triton.model import staging
from kvboost_triton.options import EngineOptions, StreamingConfig

SLOTS = 2
ALIGNMENT = 512  # as the allocator has it, so that a kernel sees no difference
POOL_TOKENS = 4096  # unless num_blocks is given. A longer context overflows to the host.
LEAST_POOL_TOKENS = 1024  # where no more than that lets every layer stay
PLANNED_ROWS = 8192  # in a step, where prefill_chunk_size sets no limit
WORKSPACE_BYTES = 256 << 20  # for cuBLAS, compiled kernels, and gaps in the allocator's memory
# A pass costs the longer of its copies and its arithmetic. 50 TFLOP/s over 12.5 GB/s is a typical gaming card.
FLOPS_PER_LINK_BYTE = 4000


class Plan(NamedTuple):
    budget: int
    layers: int
    streamed: tuple[int, ...]
    parts: dict[str, int]  # the bytes on the device, by what they are for
    pages: int
    table_bytes: int  # of the embedding, where that stays on the host
    bytes_per_pass: int
    free_rows: int  # a step of up to so many rows takes no longer than the copies do

    @property
    def device_bytes(self) -> int:
        return sum(self.parts.values())


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _bytes(own: Iterable[Tensor], model: PreTrainedModel, itemsize: int) -> int:
    """As they will be, once cast."""
    return sum(aligned(t.numel() * (itemsize if t.dtype == model.dtype else t.element_size())) for t in own)


def layers_of(model: PreTrainedModel) -> nn.ModuleList | None:
    layers = getattr(model.get_decoder(), "layers", None)
    return layers if isinstance(layers, nn.ModuleList) else None


def is_tied(model: PreTrainedModel) -> bool:
    """Whether the head uses the embedding's table, which then has to be on the device."""
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def activation_bytes(model: PreTrainedModel, options: EngineOptions, itemsize: int) -> int:
    """A bound on what a step holds at once: the MLP's three products, the norms in fp32, and sampling."""
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = max(inner, experts * ((getattr(config, "moe_intermediate_size", None) or inner) + config.hidden_size))
    row = 4 * inner * itemsize + 24 * config.hidden_size
    return (options.prefill_chunk_size or PLANNED_ROWS) * row + options.max_batch_size * config.vocab_size * 32


def make_plan(model: PreTrainedModel, options: EngineOptions, itemsize: int, free: int) -> Plan:
    """Keep as many layers as fit. What is left over goes to the pool."""
    asked, config = options.streaming_config or StreamingConfig(), model.config.get_text_config()
    budget, layers = min(asked.vram_budget_bytes or free, free), layers_of(model)
    if layers is None:
        raise ValueError(f"{config.model_type} models cannot be streamed: their decoder has no list of layers")
    sizes = [_bytes(tensors(layer), model, itemsize) for layer in layers]
    table = 0 if is_tied(model) else _bytes(tensors(model.get_input_embeddings()), model, itemsize)
    others = _bytes(tensors(model), model, itemsize) - sum(sizes) - table
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    page_bytes = 2 * len(layers) * options.block_size * kv_heads * head_size * itemsize
    pages = options.num_blocks or -(-min(POOL_TOKENS, config.max_position_embeddings) // options.block_size)
    scratch = 2 * staging.BUFFER_BYTES + 3 * w4.SCRATCH_WEIGHTS * itemsize + WORKSPACE_BYTES
    weights = sum(own.numel() * (1 if own.is_floating_point() else 2 * own.element_size()) for own in tensors(layers))

    def plan(streamed: tuple[int, ...], pages: int = pages) -> Plan:
        moved = sum(sizes[number] for number in streamed)
        parts = {
            "resident layers": sum(sizes) - moved,
            "slots for streamed layers": SLOTS * max((sizes[number] for number in streamed), default=0),
            "head and other weights": others,
            "KV pool": pages * page_bytes,
            "activations": activation_bytes(model, options, itemsize),
            "buffers and workspace": scratch,
        }
        return Plan(
            budget, len(layers), streamed, parts, pages, table, moved, FLOPS_PER_LINK_BYTE * moved // (2 * weights)
        )

    fitted = asked.keep_first_k is None and asked.keep_last_k is None
    if fitted:  # evenly spread, so that the link always has a layer to copy while a resident one computes
        counts = range(len(layers) + 1)
        plans = [plan(tuple(index * len(layers) // count for index in range(count))) for count in counts]
        if not options.num_blocks:
            plans.insert(1, plan((), min(pages, -(-LEAST_POOL_TOKENS // options.block_size))))
    else:
        plans = [plan(tuple(range(asked.keep_first_k or 0, len(layers) - (asked.keep_last_k or 0))))]
    best = next((own for own in plans if own.device_bytes <= budget), None)
    if best is None:
        least = min(own.device_bytes for own in plans)
        what = (
            f"the budget of {budget} bytes" if budget == asked.vram_budget_bytes else f"the free memory, {free} bytes,"
        )
        knobs = ("" if fitted else "keep_first_k, keep_last_k, ") + "prefill_chunk_size, num_blocks or max_batch_size"
        raise ValueError(
            f"{what} is too small: this model needs at least {least} ({least / 2**30:.2f} GiB) on the device. "
            f"A smaller {knobs} lowers that"
        )
    if options.num_blocks:
        return best
    # Where memory is short the pool gets all that is left, and otherwise half.
    short = fitted and best is not plans[0]
    more = (budget - best.device_bytes) // page_bytes // (1 if short else 2)
    most = options.max_batch_size * -(-config.max_position_embeddings // options.block_size)
    return plan(best.streamed, min(best.pages + more, most))
