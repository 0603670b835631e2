"""Each kernel beside PyTorch's own way of doing its job, on dense tensors."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from bench import models
from bench.timing import Row, interleaved, kernel_ms
from kvboost_triton import ops
from kvboost_triton.batch import PagedBatch
from kvboost_triton.device import upload
from kvboost_triton.packing import GROUP, Record
from kvboost_triton.rotation import Frequencies
from kvboost_triton.selfcheck import TOLERANCE

PAGE = 16


class Case(NamedTuple):
    name: str
    ours: Callable[[], Any]
    peer_name: str
    peer: Callable[[], Any]
    amount: float  # of work, in the unit's numerator
    unit: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", nargs="+", choices=models.SHAPES, help="default: by device")
    parser.add_argument("--keys", type=int, nargs="+", help="context lengths, multiples of 32 (default: by device)")
    parser.add_argument("--rounds", type=int, default=3)


class Cases:
    def __init__(self, chosen: ops.Ops, config: Any, device: torch.device) -> None:
        self.ops, self.config, self.device = chosen, config, device
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.rng = np.random.default_rng(0)

    def random(self, *size: int) -> torch.Tensor:
        return torch.randn(*size, self.config.head_dim, dtype=self.dtype, device=self.device)

    def attention(self, sequences: int, rows: int, keys: int) -> Case:
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        pages = self.rng.permutation(sequences * keys // PAGE).astype(np.int32).reshape(sequences, -1)
        q, (k, v) = self.random(sequences * rows, heads), self.random(2, pages.size, PAGE, kv_heads)
        positions = [range(keys - rows, keys)] * sequences
        batch = PagedBatch.build(positions, list(pages), functools.partial(upload, device=self.device))
        dense = [part[upload(pages, self.device)].flatten(1, 2).transpose(1, 2).contiguous() for part in (k, v)]
        dense_q = q.unflatten(0, (sequences, rows)).transpose(1, 2)
        ours = functools.partial(self.ops.paged_attention, q, k, v, batch, scale=self.config.head_dim**-0.5)
        mask = None if rows in (1, keys) else causal_lower_right(rows, keys)  # a plain mask would rule out flash
        peer = functools.partial(
            scaled_dot_product_attention, dense_q, dense[0], dense[1], mask, is_causal=rows == keys, enable_gqa=True
        )
        tolerance = 2 * TOLERANCE[self.dtype]  # both sides round
        torch.testing.assert_close(ours()[0], peer().transpose(1, 2).flatten(0, 1), atol=tolerance, rtol=tolerance)
        if rows == keys:
            return Case(f"prefill {keys}", ours, "SDPA", peer, 2 * q.numel() * keys / 1e12, "TFLOP/s")
        name = f"decode {sequences} x {keys}" if rows == 1 else f"{rows} new after {keys - rows}"
        return Case(name, ours, "SDPA", peer, 2 * k.nbytes / 1e9, "GB/s")

    def copies(self, tokens: int) -> Iterator[Case]:
        kv_heads = self.config.num_key_value_heads
        pool = self.random(self.config.num_hidden_layers, 2, 2 * tokens // PAGE, PAGE, kv_heads)
        slots = self.rng.permutation(2 * tokens // PAGE)[:, None] * PAGE + np.arange(PAGE)
        read, write = upload(slots.astype(np.int32).reshape(2, -1), self.device)
        kv = self.random(2, tokens, kv_heads)
        ours: Callable[[], Any] = functools.partial(self.ops.kv_write, *kv, *pool[0], write)
        yield self.beside_a_copy(f"KV write {tokens}", ours, 2 * kv.nbytes)
        ours = functools.partial(self.ops.paged_gather, pool, read, pool, write)
        yield self.beside_a_copy(f"gather {tokens}", ours, pool.nbytes)

        config = self.config
        frequencies = [1e4 ** -np.linspace(0, 1, config.head_dim // 2)] * config.num_hidden_layers
        rotation = Frequencies(frequencies, functools.partial(upload, device=self.device)).rotation(read)
        ours = functools.partial(self.ops.paged_gather, pool, read, pool, write, rotation)
        yield self.beside_a_copy(f"gather and rotate {tokens}", ours, pool.nbytes)
        for bits in 8, 4:
            size = tokens // GROUP, config.num_hidden_layers, kv_heads, Record.of(config.head_dim, bits).size
            packed = pool.new_empty(size, dtype=torch.uint8)
            moved = pool.nbytes // 2 + packed.nbytes
            (ours := functools.partial(self.ops.quantise, pool, read, packed, rotation, bits))()
            yield self.beside_a_copy(f"quantise int{bits} {tokens}", ours, moved)
            ours = functools.partial(self.ops.dequantise, packed, pool, write, rotation, bits)
            yield self.beside_a_copy(f"dequantise int{bits} {tokens}", ours, moved)
        ours = functools.partial(self.ops.deviation, kv[0], pool[0, 1], read)
        yield self.beside_a_copy(f"deviation {tokens}", ours, kv.nbytes)
        q, pages = self.random(32, config.num_attention_heads), range(tokens // PAGE)
        batch = PagedBatch.build([range(tokens - 32, tokens)], [pages], functools.partial(upload, device=self.device))
        lse = self.ops.paged_attention(q, *pool[0], batch, scale=0.1, return_lse=True)[1]
        ours = functools.partial(self.ops.attention_mass, q, pool[0, 0], lse, batch, scale=0.1)
        yield self.beside_a_copy(f"attention mass 32 x {tokens}", ours, kv[0].nbytes)

    def beside_a_copy(self, name: str, ours: Callable[[], Any], moved: int) -> Case:
        """The peer reads and writes as many bytes in all, so the speed-up is the share of the copy bandwidth."""
        first, second = torch.zeros((2, moved // 2), dtype=torch.uint8, device=self.device)
        return Case(name, ours, "copy", functools.partial(second.copy_, first), moved / 1e9, "GB/s")

    def all(self, lengths: list[int]) -> Iterator[Case]:
        for keys in lengths:
            for sequences, rows in (1, keys), (1, 16), (1, 1), (16, 1):
                yield self.attention(sequences, rows, keys)
        yield from self.copies(min(max(lengths), 4096))


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    on_card = device.type == "cuda"
    chosen = ops.choose("triton" if on_card else "torch", device, [])
    rows = []
    for shape in arguments.shapes or (models.SHAPES[1:] if on_card else models.SHAPES[:1]):
        for case in Cases(chosen, models.config_of(shape), device).all(
            arguments.keys or ([2048, 16384] if on_card else [1024])
        ):
            peers = {"ours": case.ours, "peer": case.peer}
            ms = interleaved(
                {name: functools.partial(kernel_ms, work, device) for name, work in peers.items()}, arguments.rounds
            )
            rows.append(
                {
                    "shape": shape,
                    "case": case.name,
                    "ms": ms["ours"],
                    "rate": 1000 * case.amount / ms["ours"],
                    "unit": case.unit,
                    "peer": case.peer_name,
                    "peer ms": ms["peer"],
                    "speed-up": ms["peer"] / ms["ours"],
                }
            )
    return "Triton kernels, bf16" if on_card else "The PyTorch reference, fp32 (no card, so no Triton kernel ran)", rows
