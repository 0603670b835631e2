"""A Hugging Face model that runs on paged attention, one packed step at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton import ops
from kvboost_triton.batch import Ints, PagedBatch, slots_of
from kvboost_triton.model import hook, rope
from kvboost_triton.model.hook import Layer
from kvboost_triton.model.overflow import Overflow
from kvboost_triton.model.placing import Placed
from kvboost_triton.model.quantised import PackedLinear
from kvboost_triton.model.staging import Staging
from kvboost_triton.model.support import TESTED, UnsupportedModel
from kvboost_triton.options import EngineOptions
from kvboost_triton.packing import Layout, Record
from kvboost_triton.rotation import Frequencies
from kvboost_triton.selfcheck import Shape


@dataclass(frozen=True)
class Rows:
    """One sequence's part in a step."""

    tokens: Ints
    positions: Ints  # ascending
    pages: Sequence[int]
    wants_logits: int = 0  # those of its last so many rows
    long_rope: bool = False
    overflow: Overflow | None = None  # set where the rows lie past the pages; such parts come last


class StepOutput(NamedTuple):
    logits: Tensor  # [rows that wanted them, vocabulary]
    norms: Tensor  # [rows] fp32: the l2 norm of each row's keys in the middle layer; NaN where a row is not finite


class PagedModel:
    """Takes over a model, which must be the engine's own copy, and owns the memory of the pages."""

    def __init__(self, placed: Placed, options: EngineOptions) -> None:
        self.module, self.device, self.plan, self.streamer = placed
        model, self.dtype = self.module, self.module.dtype
        self._embedding_device = model.get_input_embeddings().weight.device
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
        self.allocate(0)
        self._shared = [weight for weight in model.parameters() if not weight.is_inference()]
        self._writes = sum(weight._version for weight in self._shared)

    def allocate(self, pages: int) -> None:
        """Replace the pool. On the host, memory is only taken as pages get written."""
        size = (len(self.layers), 2, pages, self.page_size, self.kv_heads, self.head_size)
        self.pool, self.planes = torch.empty(0), []  # the old one goes first
        with torch.inference_mode(False):
            self.pool = torch.empty(size, dtype=self.dtype, device=self.device)
        self.planes = [layer.unbind() for layer in self.pool]

    def close(self) -> None:
        """Let go of all device and pinned memory now, whoever still refers to this object."""
        self.allocate(0)
        self.staging.close()
        del self.module, self.streamer, self._shared
        devices.release_cached(self.device)

    def weights_changed(self) -> bool:
        """Whether the caller, who shares the weights, has written to one since the last time that this was asked."""
        before, self._writes = self._writes, sum(weight._version for weight in self._shared)
        return before != self._writes

    def uses_long_rope(self, length: int) -> bool:
        return self.long_above is not None and length > self.long_above

    def step(self, parts: Sequence[Rows]) -> StepOutput:
        """Compute the rows, and write their KV to their pages. Nothing here waits for the device."""
        ends = np.cumsum([len(part.tokens) for part in parts]).tolist()
        inside = [part for part in parts if not part.overflow]
        columns = [
            [part.positions for part in parts],
            [np.full_like(part.tokens, part.long_rope) for part in parts],
            [np.arange(end - part.wants_logits, end) for end, part in zip(ends, parts, strict=True)],
            [slots_of(part.pages, part.positions, self.page_size) for part in inside],
        ]
        flat = np.concatenate([own for column in columns for own in column], dtype=np.int32)
        positions, long_rows, keep, slots = self.upload(flat).split([sum(map(len, own)) for own in columns])

        ways = [(part.overflow.attention(part), len(part.tokens)) for part in parts if part.overflow]
        if inside:
            batch = PagedBatch.build([part.positions for part in inside], [part.pages for part in inside], self.upload)
            ways.insert(0, (functools.partial(self.attend_in_pool, batch, slots), len(slots)))
        norms = []

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if layer.number == len(self.layers) // 2:
                norms.append(torch.linalg.vector_norm(k, dim=(1, 2), dtype=torch.float32))
            if len(ways) == 1:
                return ways[0][0](layer, q, k, v)
            shares = zip(*(own.split([rows for _, rows in ways]) for own in (q, k, v)), strict=True)
            return torch.cat([way(layer, *share) for (way, _), share in zip(ways, shares, strict=True)])

        tokens = np.concatenate([part.tokens for part in parts])
        logits, finite = self._forward(hook.Step(attend, long_rows), tokens, positions, keep)
        return StepOutput(logits, norms[0].where(finite, torch.nan))

    def attend_in_pool(self, batch: PagedBatch, slots: Tensor, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pages = self.planes[layer.number]
        self.ops.kv_write(k, v, *pages, slots)
        return self.ops.paged_attention(q, *pages, batch, **layer.options)[0]

    def as_rows(self, buffer: Tensor, count: int, layers: int | None = None) -> tuple[Tensor, Tensor]:
        """Bytes that hold one token after another, as pages and slots for the paged gather."""
        size = torch.Size((count, 1, layers or len(self.layers), 2, self.kv_heads, self.head_size))
        rows = buffer[: size.numel() * self.dtype.itemsize].view(self.dtype).view(size)
        return rows.permute(2, 3, 0, 1, 4, 5), torch.arange(count, dtype=torch.int32, device=self.device)

    def copy_page(self, source: int, target: int, tokens: int) -> None:
        """Copy the first tokens of a page."""
        slots = np.array([[source], [target]], dtype=np.int32) * self.page_size + np.arange(tokens, dtype=np.int32)
        read, write = self.upload(slots)
        self.ops.paged_gather(self.pool, read, self.pool, write)

    def move(self, read: Ints, write: Ints, shifts: Ints, long_rope: bool) -> None:
        """Copy tokens from slot to slot, with their keys turned on by `shifts` positions."""
        source, target, by = self.upload(np.stack([read, write, shifts]))
        self.ops.paged_gather(self.pool, source, self.pool, target, self.frequencies[long_rope].rotation(by))

    def trial(self, attend: hook.Attend, tokens: Ints, positions: Ints, long_rope: bool = False) -> None:
        """Run the model for what `attend` does, which may cut it short."""
        places, long_rows = self.upload(np.stack([positions, np.full_like(tokens, long_rope)]))
        with contextlib.suppress(hook.StopForward):
            self._forward(hook.Step(attend, long_rows), tokens, places, places[:0])

    @torch.inference_mode()
    def _forward(self, step: hook.Step, tokens: Ints, positions: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the rows to keep, and whether each row is finite."""
        reset = hook.STEP.set(step)
        try:
            logits = self.module(
                input_ids=devices.upload(tokens.astype(np.int64), self._embedding_device)[None],
                position_ids=positions.long()[None],
                use_cache=False,
                logits_to_keep=keep.long(),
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
