"""Computes the gated delta rule and Mamba-2's scan over packed rows. Mamba-2 is the rule without its correction.

    q, k      [rows, key heads, key size]; Mamba-2's C and B
    v         [rows, heads, value size]; its x
    gates     [rows, heads]
    states    [slots, heads, key size, value size] fp32
    batch     see `recurrence.StateBatch`
    returns   [rows, heads, value size]

A program keeps some columns of one head's state in registers. A short sequence goes a row at a time, bound by the
bytes of its state, which are read and written once. A long one goes a chunk at a time on the tensor cores, and is
bound by that chain's latency. A chunk ends early at a row whose state is saved.

Within a chunk, the delta rule's corrections are a triangular system. Its inverse depends on neither the state nor the
decay, so an earlier launch finds it for all chunks at once. The inverse for any run of rows is a block of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost_triton.kernels.launch import Launch, needs_gpu, planned
from kvboost_triton.kernels.scores import load_rows
from kvboost_triton.kernels.tiles import padded
from kvboost_triton.recurrence import LEAST_DECAY, NORM_EPS, Mamba2, ScanShape, StateBatch, scan_shape

EPS = tl.constexpr(NORM_EPS)
FLOOR = tl.constexpr(LEAST_DECAY)
MAX_KEY_SIZE = 256
_SMALL = ["gate", "beta", "A", "D", "dt_bias", "sources", "saves", "ranges"]


class _Launches(NamedTuple):
    step: Launch
    invert: Launch
    chunks: Launch
    chunk_rows: int


@triton.jit
def _gates(
    gate: tl.tensor,
    beta: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    limits: tl.tuple,
    head: tl.tensor,
    base: tl.tensor,
    at: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the log of the state's decay, and the rate at which a row is written to it."""
    given = tl.load(gate + base + at).to(tl.float32)
    if beta is not None:
        return given, tl.load(beta + base + at).to(tl.float32)
    else:
        given += tl.load(dt_bias + head).to(tl.float32)
        small = tl.exp(-tl.abs(given))
        rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))  # log1p
        step = tl.clamp(tl.maximum(given, 0.0) + rest, limits[0], limits[1], propagate_nan=tl.PropagateNan.ALL)
        return step * tl.load(A + head).to(tl.float32), step


@triton.jit(do_not_specialize_on_alignment=_SMALL)
def _scan_step(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gate: tl.tensor,
    beta: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    ranges: tl.tensor,
    strides: tl.tuple,
    limits: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    first = tl.load(ranges + 2 * sequence)
    stop = tl.load(ranges + 2 * sequence + 1)
    if first == stop:
        return
    key = tl.arange(0, KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    states += (head * KEY + key[:, None]) * VALUE + value[None, :]
    inside = (key < KEY)[:, None] & (value < VALUE)[None, :]
    source = tl.load(sources + first).to(tl.int64)
    state = tl.load(states + source * strides[3], mask=tl.where(source >= 0, inside, False), other=0.0)
    for index in range(first, stop):
        row = tl.cast(index, tl.int64)
        at = head // GROUP * KEY + key
        query = tl.load(q + row * strides[0] + at, mask=key < KEY, other=0.0).to(tl.float32)
        address = tl.load(k + row * strides[1] + at, mask=key < KEY, other=0.0).to(tl.float32)
        given = tl.load(v + row * strides[2] + head * VALUE + value, mask=value < VALUE, other=0.0).to(tl.float32)
        decay, rate = _gates(gate, beta, A, dt_bias, limits, head, row * HEADS, head)
        state *= tl.exp(decay)
        if beta is not None:
            query *= tl.rsqrt((tl.sum(query * query) + EPS) * KEY)
            address *= tl.rsqrt(tl.sum(address * address) + EPS)
            given -= tl.sum(state * address[:, None], 0)
        state += address[:, None] * (given * rate)[None, :]
        result = tl.sum(state * query[:, None], 0)
        if D is not None:
            result += given * tl.load(D + head).to(tl.float32)
        tl.store(out + (row * HEADS + head) * VALUE + value, result.to(out.dtype.element_ty), mask=value < VALUE)
        save = tl.load(saves + row).to(tl.int64)
        tl.store(states + save * strides[3], state, mask=tl.where(save >= 0, inside, False))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["beta"])
def _delta_invert(
    q: tl.tensor,
    k: tl.tensor,
    beta: tl.tensor,
    inverses: tl.tensor,
    norms: tl.tensor,
    rows: tl.tensor,
    strides: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Invert I + tril(beta k k^T, -1), by merging blocks that double in size. Also store 1 / |q| and 1 / |k|."""
    PRECISION: tl.constexpr = "ieee" if k.dtype.element_ty == tl.float32 else "tf32"
    index = tl.arange(0, CHUNK)
    head = tl.program_id(1)
    row = (tl.program_id(0) * CHUNK + index).to(tl.int64)
    at = (head // GROUP * KEY + tl.arange(0, KEYS))[None, :]
    live = row < rows
    entry = row * HEADS + head
    queries = load_rows(q + row[:, None] * strides[0] + at, live, KEY, KEYS).to(tl.float32)
    tl.store(norms + 2 * entry, tl.rsqrt((tl.sum(queries * queries, 1) + EPS) * KEY), mask=live)
    keys = load_rows(k + row[:, None] * strides[1] + at, live, KEY, KEYS)
    i = index[:, None]
    j = index[None, :]
    products = tl.dot(keys, tl.trans(keys), input_precision="ieee")
    scale = tl.rsqrt(tl.sum(tl.where(i == j, products, 0.0), 1) + EPS)
    tl.store(norms + 2 * entry + 1, scale, mask=live)
    system = products * (scale * tl.load(beta + entry, mask=live, other=0.0).to(tl.float32))[:, None] * scale[None, :]
    system = tl.where((i > j) & (tl.abs(system) < 1e9), system, 0.0)  # one sequence's NaN must not reach the next
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -system, 0.0))
    size = tl.full((), 2, tl.int32)
    while size < CHUNK:
        corner = tl.where((i ^ j >= size) & (i ^ j < 2 * size), system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION)
        size *= 2
    tl.store(inverses + entry[:, None] * CHUNK + j, inverse.to(inverses.dtype.element_ty), mask=live[:, None])


@triton.jit(do_not_specialize_on_alignment=_SMALL)
def _scan_chunks(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gate: tl.tensor,
    beta: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    saves: tl.tensor,
    ranges: tl.tensor,
    inverses: tl.tensor,
    norms: tl.tensor,
    strides: tl.tuple,
    limits: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    dtype: tl.constexpr = v.dtype.element_ty
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    first = tl.load(ranges + 2 * sequence)
    stop = tl.load(ranges + 2 * sequence + 1)
    if first == stop:
        return
    key = tl.arange(0, KEYS)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    index = tl.arange(0, CHUNK)
    cell = key[:, None] * VALUE + value[None, :]
    inside = (key < KEY)[:, None] & (value < VALUE)[None, :]
    states = states + head * KEY * VALUE
    source = tl.load(sources + first).to(tl.int64)
    state = tl.load(states + source * strides[3] + cell, mask=tl.where(source >= 0, inside, False), other=0.0)
    while first < stop:
        # Offsets within a chunk are int32, and are added to 64-bit scalars. Tensors of those would spill.
        start = (first // CHUNK * CHUNK).to(tl.int64)
        low = first % CHUNK
        left = tl.minimum(stop - first + low, CHUNK)
        save = tl.load(saves + start + index, mask=(index >= low) & (index < left), other=-1)
        high = tl.min(tl.where(save >= 0, index + 1, left))
        live = (index >= low) & (index < high)
        base = start * HEADS + head
        key_head = head // GROUP * KEY
        row = tl.where(live, index, low)
        decay, rate = _gates(gate, beta, A, dt_bias, limits, head, base, row * HEADS)
        decay = tl.where(live, tl.where(decay < FLOOR, FLOOR, decay), 0.0)
        rate = tl.where(live, rate, 0.0)
        since = tl.cumsum(decay, 0)
        whole = tl.sum(decay)
        between = tl.exp(tl.where(index[:, None] >= index[None, :], since[:, None] - since[None, :], -float("inf")))
        keys = load_rows(
            k + start * strides[1] + key_head + (row[:, None] * strides[1] + key[None, :]), live, KEY, KEYS
        )
        cells = live[:, None] & (value < VALUE)[None, :]
        rounded = state.to(dtype)
        given = tl.load(
            v + start * strides[2] + head * VALUE + (row[:, None] * strides[2] + value[None, :]), cells, 0.0
        )
        if beta is not None:
            key_scale = tl.load(norms + 2 * base + 1 + 2 * HEADS * row)
            held = tl.dot(keys, rounded, input_precision="ieee") * (key_scale * tl.exp(since))[:, None]
            inverse = tl.load(inverses + base * CHUNK + (row[:, None] * (HEADS * CHUNK) + index[None, :])) * between
            written = tl.dot(inverse.to(dtype), ((given - held) * rate[:, None]).to(dtype), input_precision="ieee")
            written = tl.where(live[:, None], written * key_scale[:, None], 0.0)
        else:
            written = given * rate[:, None]
        queries = load_rows(
            q + start * strides[0] + key_head + (row[:, None] * strides[0] + key[None, :]), live, KEY, KEYS
        )
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * between
        result = tl.dot(queries, rounded, input_precision="ieee") * tl.exp(since)[:, None]
        result = tl.dot(scores.to(dtype), written.to(dtype), result, input_precision="ieee")
        if beta is not None:
            result *= tl.load(norms + 2 * base + 2 * HEADS * row)[:, None]
        else:
            result += given * tl.load(D + head).to(tl.float32)
        tl.store(out + base * VALUE + (row[:, None] * (HEADS * VALUE) + value[None, :]), result.to(dtype), mask=cells)
        lasting = (written * tl.exp(whole - since)[:, None]).to(dtype)
        state = tl.dot(tl.trans(keys), lasting, state * tl.exp(whole), input_precision="ieee")
        slot = tl.load(saves + start + high - 1).to(tl.int64)
        if slot >= 0:
            tl.store(states + slot * strides[3] + cell, state, mask=inside)
        first += high - low


@planned
def _plan(q: Tensor, k: Tensor, v: Tensor, states: Tensor, shape: ScanShape, *rest: Any) -> _Launches:
    short, long, limits, _ = rest  # the last is the small tensors' dtypes
    if shape.key_size > MAX_KEY_SIZE:
        raise ValueError(f"the kernels take keys of up to {MAX_KEY_SIZE}, not {shape.key_size}")
    # Larger tiles spill.
    needs_small_tile = v.dtype == torch.float32 or shape.key_size > 128
    chunk = 16 if needs_small_tile else 32
    values = 16 if needs_small_tile or shape.delta else 32
    keys = {"HEADS": shape.heads, "GROUP": shape.heads // shape.key_heads, "KEY": shape.key_size}
    keys["KEYS"] = padded(shape.key_size)
    strides = (q.stride(0), k.stride(0), v.stride(0), states.stride(0))
    shared = {**keys, "strides": strides, "limits": limits, "VALUE": shape.value_size}
    step_values = min(32, padded(shape.value_size))
    return _Launches(
        Launch(_scan_step, (-(-shape.value_size // step_values), shape.heads, short), **shared, VALUES=step_values),
        Launch(
            _delta_invert,
            (-(-len(v) // chunk), shape.heads),
            rows=len(v),
            strides=strides,
            **keys,
            CHUNK=chunk,
        ),
        Launch(
            _scan_chunks,
            (-(-shape.value_size // values), shape.heads, long),
            **shared,
            VALUES=values,
            CHUNK=chunk,
            num_warps=8,
            num_stages=1,
            maxnreg=255,
        ),
        chunk,
    )


def _scan(
    vectors: tuple[Tensor, ...],
    gate: Tensor,
    beta: Tensor | None,
    layer: Mamba2 | None,
    states: Tensor,
    batch: StateBatch,
) -> Tensor:
    q, k, v = vectors
    shape = scan_shape(q, k, v, [gate] if beta is None else [gate, beta], layer)
    batch.check(len(v), states, shape)
    q, k, v = (part if part[:1].is_contiguous() else part.contiguous() for part in vectors)
    small = [
        None if part is None else part.contiguous() for part in (gate, beta, *(layer[:3] if layer else [None] * 3))
    ]
    limits = tuple(min(float(limit), 3e38) for limit in (layer.limits if layer else (0, 0)))
    dtypes = tuple(None if part is None else part.dtype for part in small)
    launches = _plan(q, k, v, states, shape, len(batch.short), len(batch.long), limits, dtypes)
    out = v.new_empty(v.shape)
    tensors = (q, k, v, *small, states, out, batch.sources, batch.saves)
    inverses = None
    norms = None
    if len(batch.short):
        launches.step(*tensors, batch.short)
    if len(batch.long):
        if shape.delta:
            inverses = v.new_empty((*gate.shape, launches.chunk_rows))
            norms = states.new_empty((*gate.shape, 2))
            launches.invert(q, k, small[1], inverses, norms)
        launches.chunks(*tensors, batch.long, inverses, norms)
    return out


@needs_gpu
def gated_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, batch: StateBatch) -> Tensor:
    """Run the gated delta rule, with q and k normalised first.

    For each row: S = exp(g) S; S += beta k (v - k S); out = q S / sqrt(key size).
    """
    return _scan((q, k, v), g, beta, None, states, batch)


@needs_gpu
def mamba2_scan(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, layer: Mamba2, states: Tensor, batch: StateBatch
) -> Tensor:
    """Run Mamba-2's scan. For each row: S = exp(step A) S + step B x; out = C S + D x."""
    return _scan((C, B, x), dt, None, layer, states, batch)
