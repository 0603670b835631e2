"""Which layers stay on the device, and which are streamed, within a budget of bytes. It needs only shapes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from transformers import PreTrainedModel

from kvboost_triton.kv import staging
from kvboost_triton.kv.states import slot_count
from kvboost_triton.layers import moe
from kvboost_triton.layers.parts import is_tied, layers_of
from kvboost_triton.layers.streaming import SLOTS
from kvboost_triton.loading import footprint
from kvboost_triton.loading.footprint import HostExperts
from kvboost_triton.model import graphs
from kvboost_triton.moe import MOST_SLOTS
from kvboost_triton.options import EngineOptions, StreamingConfig
from kvboost_triton.quantised import SCRATCH_WEIGHTS

POOL_TOKENS = 4096  # unless num_blocks is given. A longer context overflows to the host.
LEAST_POOL_TOKENS = 1024  # where no more than that lets every layer stay
# A pass costs the longer of its copies and its arithmetic. 50 TFLOP/s over 12.5 GB/s is a typical gaming card.
FLOPS_PER_LINK_BYTE = 4000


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
    max_states: int = 1  # the requests that have room for a recurrent state
    expert_slots: int = 0  # where the experts live on the host
    host_experts: HostExperts = HostExperts()

    @property
    def device_bytes(self) -> int:
        return sum(self.parts.values())


class _Division(NamedTuple):
    """One way to divide a model between the device and the host."""

    pages: int
    table_bytes: int
    graphs: bool = False
    streamed: tuple[int, ...] = ()
    expert_slots: int = 0
    max_states: int = 1


class _Planner:
    def __init__(self, model: PreTrainedModel, options: EngineOptions, itemsize: int, free: int) -> None:
        self._options = options
        self._free = free
        config = model.config.get_text_config()
        self._asked = options.streaming_config or StreamingConfig()
        self.budget = min(self._asked.vram_budget_bytes or free, free)
        if (layers := layers_of(model)) is None:
            raise ValueError(f"{config.model_type} models cannot be streamed: their decoder has no list of layers")
        self._layer_bytes = [footprint.module_bytes(layer, model.dtype, itemsize) for layer in layers]
        self._other_bytes = footprint.module_bytes(model, model.dtype, itemsize) - sum(self._layer_bytes)
        stays = is_tied(model) or config.model_type.startswith(("gemma3n", "gemma4"))  # which use the table themselves
        self._table_bytes = 0 if stays else footprint.module_bytes(model.get_input_embeddings(), model.dtype, itemsize)
        self._page_bytes = options.block_size * sum(footprint.kv_width(layer, config) for layer in layers) * itemsize
        self._state_bytes = footprint.state_bytes(model)
        self._activation_bytes = footprint.activation_bytes(model, options, itemsize)
        self._graph_bytes = 0 if graphs.obstacle(model, options) else footprint.graph_bytes(model, options, itemsize)
        self._scratch_bytes = 2 * staging.BUFFER_BYTES + 3 * SCRATCH_WEIGHTS * itemsize + footprint.WORKSPACE_BYTES
        self._context_pages = -(-(options.context_length or config.max_position_embeddings) // options.block_size)
        self._weights = footprint.weight_count(layers)
        self._experts = footprint.host_experts(model, itemsize)
        self._chosen = moe.chosen_per_token(config)

    def divisions(self) -> Iterator[_Division]:
        """The best first. They give up in turn the embedding, most of the pool, experts, graphs and layers."""
        asked = self._asked
        options = self._options
        layers = len(self._layer_bytes)
        usual, few = (
            options.num_blocks or min(self._context_pages, -(-tokens // options.block_size))
            for tokens in (POOL_TOKENS, LEAST_POOL_TOKENS)
        )
        division = _Division(usual, self._table_bytes)
        between = range(asked.keep_first_k or 0, layers - (asked.keep_last_k or 0))
        if between and not self._chooses_layers:
            yield division._replace(streamed=tuple(between))
            return
        resident = division._replace(graphs=self._graph_bytes > 0)
        yield from (resident._replace(table_bytes=0), resident)
        for one in dict.fromkeys([resident, division]):
            yield one._replace(pages=few)
            if self._experts.total:
                yield from (one._replace(pages=pages, expert_slots=self._experts.per_layer) for pages in (usual, few))
        # Evenly spread, so that the link always has a layer to copy while a resident one computes.
        for count in range(1, layers + 1) if self._chooses_layers else ():
            yield division._replace(streamed=tuple(index * layers // count for index in range(count)))

    @property
    def _chooses_layers(self) -> bool:
        return self._asked.keep_first_k is None and self._asked.keep_last_k is None

    def plan(self, division: _Division) -> MemoryPlan:
        away = self._experts
        slots = division.expert_slots
        streamed = [self._layer_bytes[at] for at in division.streamed]
        on_host = away.bytes if slots else sum(streamed)
        parts = {
            "resident layers": sum(self._layer_bytes) - on_host,
            "slots for streamed layers": SLOTS * max(streamed, default=0),
            **({"slots for experts": slots * max(away.records)} if slots else {}),
            "head and other weights": self._other_bytes - division.table_bytes,
            "KV pool": division.pages * self._page_bytes,
            **({"recurrent states": slot_count(division.max_states) * self._state_bytes} if self._state_bytes else {}),
            "activations": self._activation_bytes,
            "CUDA graphs": self._graph_bytes if division.graphs else 0,
            "buffers and workspace": self._scratch_bytes,
        }
        unused = away.weights - away.weights * self._chosen // away.per_layer if slots else 0  # by any one row
        return MemoryPlan(
            budget=self.budget,
            layers=len(self._layer_bytes),
            parts=parts,
            bytes_per_pass=self._chosen * sum(away.records) if slots else on_host,
            free_rows=FLOPS_PER_LINK_BYTE * on_host // (2 * (self._weights - unused)),
            host_experts=away,
            **division._asdict(),
        )

    def room(self, division: _Division) -> int:
        return self.budget - self.plan(division).device_bytes

    def with_max_states(self, division: _Division) -> _Division:
        """Up to half of what is left goes to more requests at once, but less where it could hold experts."""
        if not self._state_bytes:
            return division
        room = self.room(division) // (8 if division.expert_slots else 2)
        return division._replace(max_states=min(self._options.max_batch_size, 1 + room // (2 * self._state_bytes)))

    def with_slots(self, division: _Division) -> _Division:
        """Experts get all that is left but the pool's tenth: a context past the pool would share the link with them."""
        if not division.expert_slots:
            return division
        if not self._options.num_blocks:
            division = division._replace(pages=division.pages + self.room(division) // 10 // self._page_bytes)
        slots = division.expert_slots + self.room(division) // max(self._experts.records)
        return division._replace(expert_slots=min(slots, self._experts.total, MOST_SLOTS))

    def with_pages(self, division: _Division, is_short: bool) -> _Division:
        """Where memory is short the pool gets all that is left, and otherwise its share."""
        if self._options.num_blocks:
            return division
        options = self._options
        room = self.room(division)
        if not is_short and (share := options.memory_share):
            usable = room + division.pages * self._page_bytes
            spare = options.spare_bytes(self.budget - int(share * self._free), usable, self._page_bytes)
            room = max(0, room - spare)
        elif not is_short:
            room //= 2
        most = self._options.max_batch_size * self._context_pages
        return division._replace(pages=min(division.pages + room // self._page_bytes, most))

    def refusal(self) -> ValueError:
        least = min(self.plan(division).device_bytes for division in self.divisions())
        is_asked = self.budget == self._asked.vram_budget_bytes
        what = f"the budget of {self.budget} bytes" if is_asked else f"the free memory, {self._free} bytes,"
        knobs = "" if self._chooses_layers else "keep_first_k, keep_last_k, "
        return ValueError(
            f"{what} is too small: this model needs at least {least} ({least / 2**30:.2f} GiB) on the device. "
            f"A smaller {knobs}prefill_chunk_size, num_blocks or max_batch_size lowers that"
        )


def make_plan(model: PreTrainedModel, options: EngineOptions, itemsize: int, free: int) -> MemoryPlan:
    """Take the best division that fits the budget, and hand out what it leaves over."""
    planner = _Planner(model, options, itemsize, free)
    for rank, division in enumerate(planner.divisions()):
        if planner.room(division) >= 0:
            grown = planner.with_pages(planner.with_slots(planner.with_max_states(division)), is_short=rank > 0)
            return planner.plan(grown)._replace(short=rank > 0)
    raise planner.refusal()


def graph_obstacle(model: PreTrainedModel, options: EngineOptions, plan: MemoryPlan | None) -> str | None:
    """Why a model on the Triton kernels runs without graphs; None if it has them."""
    if (cause := graphs.obstacle(model, options)) or plan is None or plan.graphs:
        return cause
    if plan.streamed:
        return "streamed layers are scheduled from the host"
    return "there is no memory for them; a smaller prefill_chunk_size or max_batch_size leaves more"
