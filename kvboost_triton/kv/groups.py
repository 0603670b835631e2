"""Layers whose KV has one shape share a tensor. A token's bytes outside the pool are in the order of the layers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kvboost_triton import device as devices
from kvboost_triton.kv.spec import LayerSpec, ModelSpec
from kvboost_triton.packing import Layout, Record
from kvboost_triton.rotation import Frequencies


def token_bytes(layer: LayerSpec, dtype: torch.dtype) -> int:
    return 2 * layer.kv_heads * layer.head_size * dtype.itemsize


def block_bytes(layer: LayerSpec, bits: int) -> int:
    return layer.kv_heads * Record.of(layer.head_size, bits).size


def layout_of(layers: Sequence[LayerSpec], dtype: torch.dtype, bits: int) -> Layout:
    return Layout(bits, sum(token_bytes(one, dtype) for one in layers), sum(block_bytes(one, bits) for one in layers))


class Columns:
    """A group's part of packed rows or blocks, each of which holds all stored layers."""

    def __init__(self, spec: ModelSpec, members: Sequence[LayerSpec], size_of: Callable[[LayerSpec], int]) -> None:
        sizes = {layer.number: size_of(layer) for layer in spec.stored_layers}
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        self._unit = math.gcd(*sizes.values())
        self._whole = sum(sizes.values())
        spans = (np.arange(starts[one.number], starts[one.number] + size_of(one), self._unit) for one in members)
        self._index = None
        if len(members) < len(sizes):
            self._index = devices.upload(np.concatenate(list(spans)) // self._unit, spec.device)

    def read(self, buffer: Tensor, count: int) -> Tensor:
        """The group's bytes of `count` rows or blocks, one after another."""
        packed = self._units(buffer, count)
        return (packed if self._index is None else packed.index_select(1, self._index)).flatten().view(torch.uint8)

    def write(self, buffer: Tensor, count: int, fill: Callable[[Tensor], None]) -> None:
        """Have such bytes filled, and put them in their places."""
        packed = self._units(buffer, count)
        part = packed if self._index is None else packed.new_empty((count, len(self._index), packed.shape[2]))
        fill(part.flatten().view(torch.uint8))
        if self._index is not None:
            packed.index_copy_(1, self._index, part)

    def _units(self, buffer: Tensor, count: int) -> Tensor:
        return buffer[: count * self._whole].view(count, -1, self._unit).view(torch.int32)


class Group:
    """The pages of some layers: [layers, 2, pages, page_size, kv_heads, head_size]."""

    def __init__(
        self, spec: ModelSpec, layers: list[LayerSpec], size: tuple[int, int], bits: int, framed: bool
    ) -> None:
        self.layers, self.framed = layers, framed  # whether its pages are frames
        upload = functools.partial(devices.upload, device=spec.device)
        with torch.inference_mode(False):
            shape = len(layers), 2, *size, layers[0].kv_heads, layers[0].head_size
            self.pages = torch.empty(shape, dtype=spec.dtype, device=spec.device)
        self.frequencies = {
            regime: Frequencies([table[layer.number] for layer in layers], upload, spec.interleaved)
            for regime, table in spec.frequencies.items()
        }
        self.rows = Columns(spec, layers, functools.partial(token_bytes, dtype=spec.dtype))
        self.blocks = Columns(spec, layers, functools.partial(block_bytes, bits=bits))


def make_groups(spec: ModelSpec, pages: int, frames: int, page_size: int, bits: int) -> list[Group]:
    """With `frames`, the layers that see only so far back get that many, in groups of their own."""
    alike: dict[tuple[bool, int, int, int], list[LayerSpec]] = {}
    for layer in spec.stored_layers:
        framed = bool(frames and spec.window_of(layer))
        half = len(spec.frequencies[False][layer.number])
        alike.setdefault((framed, layer.kv_heads, layer.head_size, half), []).append(layer)
    return [
        Group(spec, layers, (frames if framed else pages, page_size), bits, framed)
        for (framed, *_), layers in alike.items()
    ]


def as_pages(rows: Tensor, like: Tensor) -> Tensor:
    """View bytes that hold one token after another as pages of one token, for the paged gather to or from `like`."""
    return rows.view(like.dtype).view(-1, 1, len(like), 2, *like.shape[4:]).permute(2, 3, 0, 1, 4, 5)
