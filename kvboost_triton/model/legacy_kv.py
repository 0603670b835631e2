"""Reads stored chunks that hold every head's keys and values for every layer, where the pool keeps less.

Version 1 of the format allows that layout for MLA and for layers that share KV, if all layers then have one shape.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from kvboost_triton.kv.groups import layout_of
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import LayerSpec
from kvboost_triton.layers import mla
from kvboost_triton.packing import GROUP, ChunkTransfer, PackedChunk
from kvboost_triton.reference.kivi import dequantise
from kvboost_triton.rotation import Frequencies


class Expanded:
    """An `Upgrade` for the transfer. Its `layout` is None for a model that has no such chunks."""

    def __init__(self, model: Any, pool: KVPool) -> None:
        self._spec = pool.spec
        self._upload = pool.upload
        self._bits = pool.layout.bits
        # Weakly, so that a closed engine's weights are freed.
        self._latent = {one.layer_idx: weakref.proxy(one) for one in model.modules() if mla.is_latent(one)}
        self._layers = list(map(self._expanded, self._spec.layers))
        shapes = {(layer.kv_heads, layer.head_size) for layer in self._layers}
        layout = layout_of(self._layers, self._spec.dtype, self._bits)
        self.layout = layout if len(shapes) == 1 and layout != pool.layout and not self._spec.states else None
        self._factors: dict[int, Tensor] = {}

    @torch.inference_mode()
    def convert(self, chunk_transfer: ChunkTransfer) -> ChunkTransfer:
        """The same tokens as whole rows of the pool's layout."""
        kv = self._unpack(chunk_transfer)
        parts = [
            self._compress(layer.number, *kv[layer.number]) if layer.latent else kv[layer.number].transpose(0, 1)
            for layer in self._spec.stored_layers
        ]
        rows = torch.cat([part.flatten(1) for part in parts], dim=1).to("cpu", self._spec.dtype)
        return chunk_transfer._replace(packed=PackedChunk([rows.flatten().view(torch.uint8)], len(rows)))

    def _expanded(self, layer: LayerSpec) -> LayerSpec:
        if layer.latent:
            return layer._replace(kv_heads=layer.heads, head_size=self._latent[layer.number].v_head_dim)
        return layer

    def _unpack(self, chunk_transfer: ChunkTransfer) -> Tensor:
        """[layers, 2, tokens, kv_heads, head_size]"""
        assert self.layout
        spec = self._spec
        ((stored,), whole, tokens) = chunk_transfer.packed
        head = self._layers[0]
        rows, blocks = stored.to(spec.device).tensor_split([whole * self.layout.row_bytes])
        count = len(blocks) // self.layout.block_bytes
        shape = (head.kv_heads, head.head_size)
        kv = rows.view(spec.dtype).view(whole, len(spec.layers), 2, *shape).movedim(0, 2)
        if not count:
            return kv
        rest = kv.new_empty((len(spec.layers), 2, count, GROUP, *shape))
        slots = torch.arange(count * GROUP, dtype=torch.int32, device=spec.device)
        cos_sin = slots + (chunk_transfer.position - chunk_transfer.shift + whole) if spec.undoes_rope else slots * 0
        rotation = Frequencies(spec.frequencies[chunk_transfer.long_rope], self._upload).rotation(cos_sin)
        dequantise(blocks.view(count, len(spec.layers), head.kv_heads, -1), rest, slots, rotation, self._bits)
        return torch.cat([kv, rest.flatten(2, 3)], dim=2)[:, :, :tokens]

    def _compress(self, number: int, keys: Tensor, values: Tensor) -> Tensor:
        """The turned channels, and the latent from which the heads' keys and values came, by least squares."""
        unturned = self._latent[number].qk_nope_head_dim
        made = torch.cat([keys[..., :unturned], values], dim=2).flatten(1).double()
        found = torch.cholesky_solve(self._weight(number).T @ made.T, self._gram_factor(number)).T
        return torch.cat([keys[..., unturned:].double().mean(1), found], dim=1)

    def _weight(self, number: int) -> Tensor:
        return self._latent[number].kv_b_proj.weight.to(self._spec.device, torch.float64)

    def _gram_factor(self, number: int) -> Tensor:
        if number not in self._factors:
            gram = (weight := self._weight(number)).T @ weight
            gram.diagonal().add_(1e-10 * gram.diagonal().mean())  # for a direction that no head uses
            self._factors[number] = torch.linalg.cholesky(gram)
        return self._factors[number]
