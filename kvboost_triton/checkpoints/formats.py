"""Turns each format's tensors in a safetensors file into a quantised matrix's codes, scales and zeros.

N is a matrix's outputs, K its inputs and G its groups.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvboost_triton.checkpoints.quantization_config import Scheme, refusal
from kvboost_triton.checkpoints.safetensors import QuantTensors
from kvboost_triton.checkpoints.stored_tensor import Codes, StoredTensor
from kvboost_triton.quantised import FP8_UNIT, IN_ORDER, INTERLEAVED, unpack_nibbles

_FLOATS = ("F16", "BF16", "F32")
_WORDS = ("I32",)
_SCALES = (*_FLOATS, "F8_E4M3", "U8", "F8_E8M0")
_E8M0_BIAS = 127  # of a scale that is only an exponent
_SIGN_BIT = 128  # flipping it turns an int8 into an unsigned code


def _codes(words: Tensor, bits: int, places: tuple[int, ...] = IN_ORDER) -> Tensor:
    """Unpack int32 words into 4-bit or 8-bit codes, along the last axis."""
    return unpack_nibbles(words, places) if bits == 4 else words[..., None].contiguous().view(torch.uint8).flatten(-2)


def _nibbles(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _codes_by_output(
    words: Tensor, rows: slice, bits: int, places: tuple[int, ...] = IN_ORDER, device: Any = None
) -> Tensor:
    """Return some outputs' codes, as [outputs, n], from words of [n, N * bits / 32]."""
    per_word = 32 // bits
    codes = _codes(words[:, rows.start // per_word : -(-rows.stop // per_word)].to(device), bits, places)
    return codes[:, rows.start % per_word :][:, : rows.stop - rows.start].T


def _items_per_scale(size: int, count: int, *configured: int | None) -> int:
    """Return how many of `size` items share each of `count` scales, or 0 if that cannot be told.

    The sizes that the config names come first, since the tensors do not show that a last group is shorter.
    """
    for span in configured:
        if span and count > 1 and -(-size // span) == count:
            return span
    return size // count if count and size % count == 0 else 0


def _bits(fields: QuantTensors, field: str, words: int, inputs: int) -> int:
    if (bits := 32 * words // inputs) not in (4, 8):
        raise refusal(f"{bits}-bit weights, as in {fields.key(field)},")
    return bits


def _ordered(stored: StoredTensor, fields: QuantTensors, field: str) -> StoredTensor:
    """Sort the inputs so that each group's lie together. With activation order, `field` names each input's group."""
    if not fields.has(field):
        return stored
    fields.expect(field, stored.shape[1:], ("I32", "I64"))
    groups, order = fields.read(field).sort(stable=True)
    inputs = torch.arange(stored.shape[1])
    if not torch.equal(groups.long(), inputs // stored.group):
        raise ValueError(f"{fields.key(field)} does not put {stored.group} inputs in each group")

    def read(rows: slice, device: torch.device) -> Codes:
        part: Any = stored.read(rows, device)
        return part._replace(codes=part.codes[:, order.to(device)])

    return stored if torch.equal(order, inputs) else stored._replace(read=read, order=order)


def _awq_gemm(fields: QuantTensors, scheme: Scheme, inputs: int) -> StoredTensor:
    """Read AutoAWQ's GEMM format: qweight [K, N / 8], qzeros [G, N / 8], scales [G, N]."""
    groups, outputs = fields.shape("scales", 2)
    fields.expect("qweight", (inputs, outputs // 8), _WORDS)
    fields.expect("qzeros", (groups, outputs // 8), _WORDS)
    fields.expect("scales", (groups, outputs), _FLOATS)

    def read(rows: slice, device: torch.device) -> Codes:
        codes, zeros = (
            _codes_by_output(fields.read(name), rows, 4, INTERLEAVED, device) for name in ("qweight", "qzeros")
        )
        return Codes(codes, fields.read("scales")[:, rows].T.to(device), zeros)

    group = _items_per_scale(inputs, groups, scheme.encoding.group, *scheme.groups)
    return StoredTensor(fields.name, (outputs, inputs), read, "int4", group, "points")


def _awq_gemv(fields: QuantTensors, scheme: Scheme, inputs: int) -> StoredTensor:
    """Read AutoAWQ's GEMV format: qweight [N, K / 8], and qzeros [N, G / 8] and scales [N, G], padded with zeros."""
    group = scheme.encoding.group or inputs
    outputs, width = fields.shape("scales", 2)
    fields.expect("qweight", (outputs, inputs // 8), _WORDS)
    fields.expect("qzeros", (outputs, -(-width // 8)), _WORDS)
    groups = inputs // group
    used = int(fields.read("scales").any(0).sum())
    if used != groups:
        raise ValueError(f"a layer has scales for {used} groups, and the group_size in config.json makes {groups}")

    def read(rows: slice, device: torch.device) -> Codes:
        codes, zeros, scales = (fields.read(name)[rows].to(device) for name in ("qweight", "qzeros", "scales"))
        return Codes(_codes(codes, 4), scales[:, :groups], _codes(zeros, 4)[:, :groups])

    return StoredTensor(fields.name, (outputs, inputs), read, "int4", group, "points")


def _gptq(fields: QuantTensors, scheme: Scheme, inputs: int) -> StoredTensor:
    """Read GPTQ: qweight [K * bits / 32, N], qzeros [G, N * bits / 32], scales [G, N], and perhaps g_idx [K]."""
    groups, outputs = fields.shape("scales", 2)
    bits = _bits(fields, "qweight", fields.shape("qweight", 2)[0], inputs)
    fields.expect("qweight", (inputs * bits // 32, outputs), _WORDS)
    fields.expect("qzeros", (groups, -(-outputs * bits // 32)), _WORDS)
    fields.expect("scales", (groups, outputs), _FLOATS)
    # The first format takes 1 from each zero by subtracting whole words, so a zero of 0 borrows from the next.
    ones = {4: 0x11111111, 8: 0x01010101}[bits] if scheme.packing == "gptq" else 0

    def read(rows: slice, device: torch.device) -> Codes:
        codes, scales = (fields.read(name)[:, rows].to(device).T for name in ("qweight", "scales"))
        return Codes(
            _codes(codes, bits), scales, _codes_by_output(fields.read("qzeros") + ones, rows, bits, device=device)
        )

    group = _items_per_scale(inputs, groups, scheme.encoding.group, *scheme.groups)
    return _ordered(StoredTensor(fields.name, (outputs, inputs), read, f"int{bits}", group, "points"), fields, "g_idx")


def _scale_reader(
    fields: QuantTensors, field: str, shape: Sequence[int], scheme: Scheme
) -> tuple[int, Callable[..., Tensor]]:
    """Return the group size, and a function that reads some rows' scales as [rows, G].

    The scales may be stored by tensor, channel, group or block.
    """
    found = fields.shape(field)
    fields.expect(field, found, _SCALES)
    down, across = (found[0], math.prod(found[1:])) if found else (1, 1)
    height = _items_per_scale(shape[0], down, scheme.block[0])
    widths = scheme.block[1:] if height > 1 else (scheme.encoding.group, *scheme.groups)
    group = _items_per_scale(shape[1], across, *widths)
    if not height:
        raise ValueError(f"{fields.key(field)} is {list(found)}, which does not divide a matrix of {list(shape)}")

    def read(rows: slice, device: torch.device) -> Tensor:
        scales = fields.read(field).reshape(down, across)
        first = rows.start // height
        scales = scales[first : -(-rows.stop // height)].to(device)
        values = torch.exp2(scales.float() - _E8M0_BIAS) if scales.dtype == torch.uint8 else scales.float()
        return values[torch.arange(rows.start, rows.stop, device=device) // height - first]

    return group, read


def _pack_quantized(fields: QuantTensors, scheme: Scheme, inputs: int) -> StoredTensor:
    """Read compressed-tensors: weight_packed [N, K * bits / 32], and perhaps weight_zero_point [N * bits / 32, G]."""
    outputs, words = fields.shape("weight_packed", 2)
    bits = _bits(fields, "weight_packed", words, inputs)
    group, scales_of = _scale_reader(fields, "weight_scale", (outputs, inputs), scheme)
    fields.expect("weight_packed", (outputs, -(-inputs * bits // 32)), _WORDS)
    has_zeros = fields.has("weight_zero_point") or not scheme.symmetric
    if has_zeros:
        fields.expect("weight_zero_point", (-(-outputs * bits // 32), -(-inputs // (group or 1))), _WORDS)

    def read(rows: slice, device: torch.device) -> Codes:
        codes = _codes(fields.read("weight_packed")[rows].to(device), bits)[:, :inputs]
        scales = scales_of(rows, device)
        if has_zeros:
            return Codes(codes, scales, _codes_by_output(fields.read("weight_zero_point").T, rows, bits, device=device))
        return Codes(codes, scales, torch.full_like(scales, 1 << (bits - 1), dtype=torch.uint8))

    stored = StoredTensor(fields.name, (outputs, inputs), read, f"int{bits}", group, "points")
    return _ordered(stored, fields, "weight_g_idx")


def _eight_bit(fields: QuantTensors, scheme: Scheme, inputs: int) -> StoredTensor:
    """Read FP8 or int8: weight [N, K]. Its scales multiply it, even those called `weight_scale_inv`."""
    shape = fields.shape("weight", 2)
    dtype = fields.dtype("weight")
    layout = {"F8_E4M3": "fp8", "I8": "int8"}.get(dtype)
    if not layout:
        raise refusal(f"{dtype} weights, as in {fields.key('weight')},")
    scales_field = "weight_scale_inv" if fields.has("weight_scale_inv") else "weight_scale"
    group, scales_of = _scale_reader(fields, scales_field, shape, scheme)
    if layout == "int8" and not scheme.symmetric:
        fields.shape("weight_zero_point")  # raises, with its name, if it is missing
    has_zeros = fields.has("weight_zero_point") and bool(fields.read("weight_zero_point").float().any())
    if has_zeros:
        fields.expect("weight_zero_point", (shape[0], shape[1] // (group or 1)), ("I8",))

    def read(rows: slice, device: torch.device) -> Codes:
        codes = fields.read("weight")[rows].contiguous().to(device).view(torch.uint8)
        scales = scales_of(rows, device)
        if layout == "fp8":
            return Codes(codes, scales * FP8_UNIT)
        zeros = fields.read("weight_zero_point")[rows].to(device).view(torch.uint8) ^ _SIGN_BIT if has_zeros else None
        return Codes(codes ^ _SIGN_BIT, scales, zeros)

    return StoredTensor(fields.name, shape, read, layout, group, "points" if has_zeros else None)


def _fp4(fields: QuantTensors, field: str, scheme: Scheme) -> StoredTensor:
    """Read MXFP4 or NVFP4: two codes a byte, and a one-byte scale for each group. NVFP4 scales the matrix too."""
    outputs, *others = fields.shape(field)
    fields.expect(field, (outputs, *others), ("U8",))
    shape = outputs, 2 * math.prod(others)
    scales_field = "scales" if field == "blocks" else "weight_scale"
    if fields.dtype(scales_field) in _FLOATS:
        raise refusal(f"4-bit integers in bytes, as in {fields.key(field)},")
    group, scales_of = _scale_reader(fields, scales_field, shape, scheme)
    global_scales = {
        name: fields.read(name).item() for name in ("weight_scale_2", "weight_global_scale") if fields.has(name)
    }
    if not global_scales and field != "blocks" and fields.dtype("weight_scale") == "F8_E4M3":
        fields.shape("weight_global_scale" if field == "weight_packed" else "weight_scale_2")  # raises, with its name

    def read(rows: slice, device: torch.device) -> Codes:
        scales = (
            scales_of(rows, device)
            * global_scales.get("weight_scale_2", 1)
            / global_scales.get("weight_global_scale", 1)
        )
        return Codes(_nibbles(fields.read(field)[rows].to(device).flatten(1)), scales)

    return StoredTensor(fields.name, shape, read, "fp4", group)


def matrix(fields: QuantTensors, field: str, scheme: Scheme, inputs: int) -> StoredTensor:
    """Return the quantised matrix whose codes are in `field`."""
    if field != "qweight" and fields.dtype(field) == "U8":
        stored = _fp4(fields, field, scheme)
    elif field == "qweight" and not scheme.packing:
        raise ValueError(f"{fields.key(field)} is AWQ's or GPTQ's, and config.json names neither")
    else:
        packings = {"gemm": _awq_gemm, "gemv": _awq_gemv, "weight_packed": _pack_quantized, "weight": _eight_bit}
        read_format = packings.get(scheme.packing if field == "qweight" else field, _gptq)
        stored = read_format(fields, scheme, inputs)
    if not stored.group:
        raise ValueError(f"the scales of {fields.name} do not divide its {inputs} inputs into groups")
    return stored
