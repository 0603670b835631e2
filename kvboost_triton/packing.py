"""The form that KV has outside the pool. docs/disk-format.md describes it byte by byte.

A chunk's first `unquantised_tokens` tokens are rows, with [2, kv_heads, head_size] of each stored layer in the model's dtype.
The rest are quantised, in blocks of `GROUP` tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvboost_triton.batch import Ints, check_slots

GROUP = 32  # the tokens in a key's group, and the channels in a value's
SINKS = 4  # a text's first tokens draw so much attention that they are never quantised


class Record(NamedTuple):
    """Byte offsets within one head's part of one layer of a block. The keys' codes come first."""

    value_codes: int
    key_scales: int
    value_scales: int
    size: int

    @classmethod
    def of(cls, head_size: int, bits: int) -> Record:
        codes = GROUP * head_size * bits // 8
        value_scales = 2 * codes + 4 * head_size
        return cls(codes, 2 * codes, value_scales, value_scales + 4 * GROUP * -(-head_size // GROUP))


def check_blocks(packed: Tensor, pool: Tensor, slots: Tensor, bits: int) -> Record:
    """Refuse blocks that do not belong with a pool, before a kernel reads out of bounds."""
    check_slots(pool, slots, all_layers=True)
    layers, _, _, _, kv_heads, head_size = pool.shape
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    record = Record.of(head_size, bits)
    expected = (len(slots) / GROUP, layers, kv_heads, record.size)
    contiguous = all(part.is_contiguous() for part in (packed, pool, slots))
    if packed.shape != expected or packed.dtype != torch.uint8 or not contiguous:
        raise ValueError(f"expected contiguous pages, slots, and uint8 blocks of {expected}; got {list(packed.shape)}")
    return record


class Layout(NamedTuple):
    bits: int  # 16 where nothing is quantised
    row_bytes: int
    block_bytes: int
    expanded: Layout | None = None  # where stored chunks may also hold every head's KV for every layer
    state_rows: int = 0  # a snapshot of recurrent state is stored as so many whole rows

    def size(self, tokens: int, unquantised_tokens: int) -> int:
        return unquantised_tokens * self.row_bytes + -(-(tokens - unquantised_tokens) // GROUP) * self.block_bytes

    def packed(self, kv: Tensor, tokens: int, unquantised_tokens: int) -> PackedChunk | None:
        """A stored chunk's bytes; None if they have the wrong size."""
        if kv.shape == (self.size(tokens, unquantised_tokens),):
            return PackedChunk([kv], unquantised_tokens)
        fits = self.expanded is not None and kv.shape == (self.expanded.size(tokens, unquantised_tokens),)
        return PackedChunk([kv], unquantised_tokens, tokens) if fits else None


class PackedChunk(NamedTuple):
    """A chunk's bytes in host memory."""

    views: list[Tensor]  # uint8, to be read one after another
    unquantised_tokens: int
    expanded_tokens: int = 0  # its length, if it has the expanded layout


class ChunkTransfer(NamedTuple):
    """A chunk on its way to or from the pool."""

    packed: PackedChunk
    slots: Ints  # each token's place in the pool; negative where a token is not wanted
    position: int  # of its first token, as its keys stand in the pool
    long_rope: bool
    shift: int = 0  # how far that is from where it was computed
    state_slot: int | None = None  # where a snapshot is, or is to go, in place of `slots`


def cut(views: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """Bytes [start, stop) of views that are read one after another."""
    pieces = []
    for view in views:
        if max(start, 0) < min(stop, len(view)):
            pieces.append(view[max(start, 0) : stop])
        start = start - len(view)
        stop = stop - len(view)
    return pieces
