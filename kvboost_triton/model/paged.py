"""A Hugging Face model that runs on paged attention, one packed step at a time."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kvboost_triton import device as devices
from kvboost_triton import ops
from kvboost_triton.batch import Ints, PagedBatch
from kvboost_triton.kv.staging import Staging
from kvboost_triton.layers import attention as hook
from kvboost_triton.layers import rope
from kvboost_triton.layers.attention import Layer
from kvboost_triton.layers.lora import Adapter
from kvboost_triton.loading.awq_formats import PackedLinear
from kvboost_triton.loading.memory_plan import graph_obstacle
from kvboost_triton.loading.placement import Placed
from kvboost_triton.loading.status import Status
from kvboost_triton.loading.support import TESTED, UnsupportedModel
from kvboost_triton.model.graphs import Graphs
from kvboost_triton.model.ranks import Ranks, mirrored
from kvboost_triton.model.step import Inputs, Rows, StepOutput, flatten
from kvboost_triton.options import EngineOptions
from kvboost_triton.packing import Layout, Record
from kvboost_triton.rotation import Frequencies
from kvboost_triton.selfcheck import Shape

_version = operator.attrgetter("_version")


@torch.no_grad()
def _embed(embedding: nn.Module, device: torch.device, tokens: Ints) -> Tensor:
    return devices.send(embedding(torch.from_numpy(tokens).long()), device)


class PagedModel:
    """Takes over a model, which must be the engine's own copy, and owns the memory of the pages."""

    def __init__(self, placed: Placed, options: EngineOptions) -> None:
        self.module, self.device, self.plan, self.streamer, self.shared = placed
        self.ranks: Ranks | None = None
        self.statuses: list[Status] = []
        self.adapter: Adapter | None = None  # of the steps to come
        self._attached: tuple[Adapter | None, list[RemovableHandle]] = None, []
        model, self.dtype = self.module, self.module.dtype
        on_host = self.plan and self.plan.table_bytes
        self._embed = functools.partial(_embed, model.get_input_embeddings(), self.device) if on_host else None
        self.config = model.config.get_text_config()
        self.page_size = options.block_size
        self.vocab_size: int = model.get_input_embeddings().weight.shape[0]
        self.context_length = rope.context_length(self.config)
        self.long_above = rope.install(model, self.device)
        self.upload = functools.partial(devices.upload, device=self.device)
        self.config._attn_implementation = hook.NAME
        # A list, not self, is in the hook's closure: a cycle would keep the pages until the next collection.
        hidden = self._hidden = list[Tensor]()
        model.get_decoder().register_forward_hook(lambda module, args, output: hidden.append(output[0][0]))

        self.layers, (self.heads, self.kv_heads, self.head_size) = self._survey()
        shape = functools.partial(Shape, self.dtype, self.heads, self.kv_heads, self.head_size, self.page_size)
        self.half = min(rope.half_width(model), self.head_size // 2)
        packed = [module for module in model.modules() if isinstance(module, PackedLinear)]
        linears = tuple(sorted({(own.in_features, len(own.scales), own.bias is not None) for own in packed}))
        self.shapes = {shape(layer.softcap, self.half, options.kv_cache_bits, linears) for layer in self.layers}
        # By RoPE regime. Keys are left as they are until `rerotation.calibrate` has found how they turn.
        still = Frequencies([np.zeros(self.half)] * len(self.layers), self.upload)
        self.frequencies, self.moves_keys = dict.fromkeys([False, self.long_above is not None], still), False
        self.ops = ops.choose(options.backend, self.device, self.shapes)
        for linear in packed:
            linear.multiply = self.ops.awq_matmul
        heads = len(self.layers) * self.kv_heads
        bits, row_bytes = options.kv_cache_bits, 2 * heads * self.head_size * self.dtype.itemsize
        self.layout = Layout(bits, row_bytes, heads * Record.of(self.head_size, bits).size)
        self.page_bytes = self.page_size * row_bytes
        self.staging = Staging(
            self.device, max(self.page_bytes, self.layout.block_bytes), self.page_bytes // len(self.layers)
        )
        self.graphs: Graphs | None = None
        self._addresses: list[int] = []
        self.why_no_graphs = graph_obstacle(self.config, options, self.plan)
        if self.ops.name != "triton":
            self.why_no_graphs = self.why_no_graphs or "they need the Triton kernels"
        if not devices.has_graphs(self.device):
            self.why_no_graphs = "they need an NVIDIA card"
        if self.why_no_graphs is None:
            self.graphs = Graphs(self.device, self.page_size, self.context_length, options.max_batch_size, self._embed)
        self.allocate(0)
        self._watched = [own for own in self.shared if isinstance(own, nn.Parameter) and not own.is_inference()]
        self._writes = sum(map(_version, self._watched))

    @mirrored
    def allocate(self, pages: int) -> None:
        """Replace the pool. On the host, memory is only taken as pages get written."""
        size = (len(self.layers), 2, pages, self.page_size, self.kv_heads, self.head_size)
        if self.graphs:
            self.graphs.clear()
        self.pool, self.planes = torch.empty(0), []  # the old one goes first
        with torch.inference_mode(False):
            self.pool = torch.empty(size, dtype=self.dtype, device=self.device)
        self.planes = [layer.unbind() for layer in self.pool]

    def close(self) -> None:
        """Let go of all device and pinned memory now, whoever still refers to this object."""
        ranks, self.ranks = self.ranks, None
        if ranks:
            ranks.close()
        self.drop_adapters()
        self.allocate(0)
        self.staging.close()
        del self.module, self.streamer, self.shared, self._watched, self._embed
        self.graphs = None
        devices.release_cached(self.device)

    def drop_adapters(self) -> None:
        """Let go of all that refers to an adapter's weights."""
        self.adapter = None
        self._attach()
        if self.graphs:
            self.graphs.clear()

    def _attach(self) -> None:
        if self._attached[0] is not self.adapter:
            for handle in self._attached[1]:
                handle.remove()
            self._attached = self.adapter, self.adapter.attach(self.module) if self.adapter else []

    def weights_changed(self) -> bool:
        """Whether the caller, who shares the weights, has written to one since the last time that this was asked."""
        before, self._writes = self._writes, sum(map(_version, self._watched))
        return before != self._writes

    def uses_long_rope(self, length: int) -> bool:
        return self.long_above is not None and length > self.long_above

    @mirrored
    @torch.inference_mode()
    def step(self, parts: Sequence[Rows]) -> StepOutput:
        """Compute the rows, and write their KV to their pages. Only the capture of a graph waits for the device."""
        if self.graphs and self._addresses != (addresses := list(map(Tensor.data_ptr, self.shared))):
            self._addresses = addresses  # the caller has assigned to a weight's `.data`
            self.graphs.clear()
        if self.graphs and (output := self.graphs.step(parts, self._compute, self.adapter)):
            return output
        flat, rows = flatten(parts, self.page_size), sum(len(part.tokens) for part in parts)
        inputs = self._inputs(flat, rows)
        inside, batch = [part for part in parts if not part.overflow], None
        if inside:
            batch = PagedBatch.build([part.positions for part in inside], [part.pages for part in inside], self.upload)
        beyond = [(part.overflow.attention(part), len(part.tokens)) for part in parts if part.overflow]
        return self._compute(inputs, batch, beyond)

    def _inputs(self, flat: Ints, rows: int) -> Inputs:
        return Inputs.of(self.upload(flat), rows, self._embed(flat[:rows]) if self._embed else None)

    def _compute(
        self, inputs: Inputs, batch: PagedBatch | None, beyond: Sequence[tuple[hook.Attend, int]] = ()
    ) -> StepOutput:
        """The batch's rows attend in the pool. Those that follow have a way of their own for each sequence."""
        ways, norms = list(beyond), []
        if batch:
            slots = inputs.slots[: len(batch.positions)]
            ways.insert(0, (functools.partial(self.attend_in_pool, batch, slots), len(slots)))

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor, *angles: Tensor) -> Tensor:
            if layer.number == len(self.layers) // 2:
                norms.append(torch.linalg.vector_norm(k, dim=(1, 2), dtype=torch.float32))
            if len(ways) == 1:
                return ways[0][0](layer, q, k, v, *angles)
            shares = zip(*(own.split([rows for _, rows in ways]) for own in (q, k, v)), strict=True)
            return torch.cat([way(layer, *share) for (way, _), share in zip(ways, shares, strict=True)])

        logits, finite = self._forward(hook.Step(attend, inputs.long_rows, None if beyond else attend), inputs)
        return StepOutput(logits, norms[0].where(finite, torch.nan))

    def attend_in_pool(
        self, batch: PagedBatch, slots: Tensor, layer: Layer, q: Tensor, k: Tensor, v: Tensor, *angles: Tensor
    ) -> Tensor:
        """With `angles`, a cosine and a sine, RoPE has yet to be applied."""
        pages = self.planes[layer.number]
        if angles:
            q = self.ops.rope_write(q, k, v, *angles, *pages, slots)
        else:
            self.ops.kv_write(k, v, *pages, slots)
        return self.ops.paged_attention(q, *pages, batch, **layer.options)[0]

    def as_rows(self, buffer: Tensor, count: int, layers: int | None = None) -> tuple[Tensor, Tensor]:
        """Bytes that hold one token after another, as pages and slots for the paged gather."""
        size = torch.Size((count, 1, layers or len(self.layers), 2, self.kv_heads, self.head_size))
        rows = buffer[: size.numel() * self.dtype.itemsize].view(self.dtype).view(size)
        return rows.permute(2, 3, 0, 1, 4, 5), torch.arange(count, dtype=torch.int32, device=self.device)

    @mirrored
    def copy_page(self, source: int, target: int, tokens: int) -> None:
        """Copy the first tokens of a page."""
        slots = np.array([[source], [target]], dtype=np.int32) * self.page_size + np.arange(tokens, dtype=np.int32)
        read, write = self.upload(slots)
        self.ops.paged_gather(self.pool, read, self.pool, write)

    @mirrored
    def move(self, read: Ints, write: Ints, shifts: Ints, long_rope: bool) -> None:
        """Copy tokens from slot to slot, with their keys turned on by `shifts` positions."""
        source, target, by = self.upload(np.stack([read, write, shifts]))
        self.ops.paged_gather(self.pool, source, self.pool, target, self.frequencies[long_rope].rotation(by))

    def trial(
        self,
        attend: hook.Attend,
        tokens: Ints,
        positions: Ints,
        long_rope: bool = False,
        attend_unturned: Callable[..., Tensor] | None = None,
    ) -> None:
        """Run the model for what `attend` does, which may cut it short."""
        flat = np.concatenate([tokens, positions, np.full_like(tokens, long_rope), np.full_like(tokens, -1)])
        inputs = self._inputs(flat, len(tokens))
        with contextlib.suppress(hook.StopForward):
            self._forward(hook.Step(attend, inputs.long_rows, attend_unturned), inputs)

    @torch.inference_mode()
    def _forward(self, step: hook.Step, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The logits of the rows to keep, and whether each row is finite."""
        self._attach()
        reset = hook.STEP.set(step)
        try:
            logits = self.module(
                input_ids=inputs.tokens.long()[None] if inputs.embedded is None else None,
                inputs_embeds=None if inputs.embedded is None else inputs.embedded[None],
                position_ids=inputs.positions.long()[None],
                use_cache=False,
                logits_to_keep=inputs.keep.long(),
                output_hidden_states=False,
                output_attentions=False,
                return_dict=True,
            ).logits[0]
            # Keys or values that are not finite make their own row's hidden state so too.
            return logits, self._hidden[-1].isfinite().all(-1)
        finally:
            hook.STEP.reset(reset)
            self._hidden.clear()

    def _survey(self) -> tuple[list[Layer], tuple[int, int, int]]:
        """Pass one token through the model, to see how each layer really attends."""
        layers, shapes = [], set()

        def record(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if v.shape != k.shape or not q.dtype == k.dtype == v.dtype == self.dtype:
                raise NotImplementedError("its queries, keys and values differ in head size or dtype")
            layers.append(layer)
            shapes.add((q.shape[1], k.shape[1], k.shape[2]))
            return torch.zeros_like(q)

        zero = np.zeros(1, dtype=np.int32)
        refuse: Callable[[str], Any] = functools.partial(UnsupportedModel, self.module.config)
        try:
            self.trial(record, zero, zero)
        except (NotImplementedError, AttributeError, TypeError, KeyError, IndexError) as error:
            raise refuse(
                str(error) if isinstance(error, NotImplementedError) else f"a trial step raised {error!r}"
            ) from error
        if [layer.number for layer in layers] != list(range(self.config.num_hidden_layers)):
            raise refuse("not every layer attends once, through transformers' attention interface")
        if len(shapes) > 1:
            raise refuse("its layers differ in their numbers or sizes of heads")
        kinds = getattr(self.config, "layer_types", None)
        slides = "sliding_attention" in kinds if kinds else getattr(self.config, "sliding_window", None)
        if slides and self.config.model_type not in TESTED and not any(layer.window for layer in layers):
            raise refuse("its sliding window exists only in the attention mask")
        return layers, shapes.pop()
