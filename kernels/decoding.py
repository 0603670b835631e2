"""Decodes a tile of quantised weights in registers, for the product kernel and the experts'. See `quantised.py`.

Two codes that lie 16 bits apart become the bits of two 16-bit floats by one mask, and are scaled as a pair. The pairs
are handled in PTX, since the assembler would pair single floats the wrong way round, and swap them before and after.
"""

from __future__ import annotations

import struct
from typing import Any

import triton
import triton.language as tl

from kvboost_triton.quantised import IQ4_VALUES, Quantised, middle

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # which has no PTX
# The 16 values as "int8" codes, four to a word.
_IQ4_WORDS = tl.constexpr(struct.unpack("<4i", bytes(value + middle("int8") for value in IQ4_VALUES)))


@triton.jit
def _halves(pairs: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(half, bitcast=True)


@triton.jit
def _twice(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Return a * b + c, where each int32 holds a pair of 16-bit floats."""
    if INTERPRETED:
        a = _halves(a, half).to(tl.float32)
        b = _halves(b, half).to(tl.float32)
        c = _halves(c, half).to(tl.float32)
        low, high = tl.split((a * b + c).to(half).to(tl.uint16, bitcast=True).to(tl.int32))
        return low | high << 16
    else:
        CODE: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if half == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@triton.jit
def _mask_into(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
    """Return words & MASK | others in one instruction, where the assembler would use two."""
    if INTERPRETED:
        return words & MASK | others
    else:
        operands = [words, tl.full(words.shape, MASK, tl.int32), others]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def _pick_bytes(first: tl.tensor, second: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Pick four of two words' eight bytes. Each of the four lowest nibbles of `choices` is an index under 8."""
    if INTERPRETED:
        picked = tl.zeros(choices.shape, tl.int32)
        for place in tl.static_range(4):
            choice = choices >> 4 * place & 7
            picked |= (tl.where(choice < 4, first, second) >> 8 * (choice & 3) & 255) << 8 * place
        return picked
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, choices], tl.int32, True, 1
        )


@triton.jit
def _look_up_iq4(words: tl.tensor) -> tl.tensor:
    """Turn each word of eight IQ4 codes into two words of "int8" codes. The table stays in four registers."""
    within_half = words & 0x77777777
    which_half = _mask_into(words >> 1, 0x44444444, tl.full(words.shape, 0x32103210, tl.int32))
    within_half = tl.join(within_half, within_half >> 16)
    which_half = tl.join(which_half, which_half >> 16)
    nothing = tl.zeros(within_half.shape, tl.int32)
    lower = _pick_bytes(nothing + _IQ4_WORDS[0], nothing + _IQ4_WORDS[1], within_half)
    upper = _pick_bytes(nothing + _IQ4_WORDS[2], nothing + _IQ4_WORDS[3], within_half)
    return _pick_bytes(lower, upper, which_half)


@triton.jit
def _load_words(
    words: tl.tensor, output: tl.tensor, block: tl.tensor, BITS: tl.constexpr, SIZE: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    at = (block * (INPUTS * BITS // 32) + tl.arange(0, INPUTS * BITS // 32))[None, :]
    words += output[:, None] * (SIZE * BITS // 32) + at  # `Quantised.check` keeps this within 32 bits
    return tl.load(words, mask=at < SIZE * BITS // 32, other=0) if SIZE % INPUTS else tl.load(words)


@triton.jit
def _nibbles(words: tl.tensor) -> tl.tensor:
    """Return a word's four pairs of codes in order, each at the bottom of two halves, with other bits above."""
    return tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))


@triton.jit
def _pairs(
    codes: tl.tensor,
    high: tl.tensor,
    output: tl.tensor,
    block: tl.tensor,
    half: tl.constexpr,
    MAGIC: tl.constexpr,
    LAYOUT: tl.constexpr,
    SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Load a tile's codes as pairs of 16-bit floats.

    An integer code goes into the mantissa of MAGIC. A float code keeps its bits, and so is too small by a power of two.
    """
    MANTISSA: tl.constexpr = half.fp_mantissa_width
    if LAYOUT == "int8" or LAYOUT == "fp8":
        words = _load_words(codes, output, block, 8, SIZE, INPUTS)
        words = tl.join(words, words >> 8)
    elif LAYOUT == "iq4":
        words = _look_up_iq4(_load_words(codes, output, block, 4, SIZE, INPUTS))
        words = tl.join(words, words >> 8)
    else:
        words = _nibbles(_load_words(codes, output, block, 4, SIZE, INPUTS))
    others = tl.full(words.shape, MAGIC * 0x10001, tl.int32)
    if LAYOUT == "fp8":
        return _mask_into(words << MANTISSA - 3, 0x007F007F << MANTISSA - 3, (words & 0x00800080) << 8)
    elif LAYOUT == "fp4":
        return _mask_into(words << MANTISSA - 1, 0x00070007 << MANTISSA - 1, (words & 0x00080008) << 12)
    else:
        if high is not None:
            BITS: tl.constexpr = 1 if LAYOUT == "int5" else 2
            above = _load_words(high, output, block, BITS, SIZE, INPUTS)
            above = tl.join(above, above >> 2)
            if BITS == 1:
                above = tl.join(above, above >> 1)
            above = _nibbles(tl.reshape(above, (output.shape[0], INPUTS // 8)))
            others = _mask_into(above << 4, (2**BITS - 1) * 0x00100010, others)
        return _mask_into(words, 0x00FF00FF if LAYOUT == "int8" or LAYOUT == "iq4" else 0x000F000F, others)


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    high: tl.tensor,
    output: tl.tensor,
    block: tl.tensor,
    scale_stride: tl.tensor,
    dtype: tl.constexpr,
    LAYOUT: tl.constexpr,
    MIDDLE: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Return the [outputs, INPUTS] tile of a block of inputs, in `dtype`. Inputs past SIZE get finite values."""
    scale_dtype: tl.constexpr = scales.dtype.element_ty
    fits_bfloat16: tl.constexpr = LAYOUT != "int8" and LAYOUT != "iq4"  # whose mantissa has 7 bits, and float16's 10
    half: tl.constexpr = tl.bfloat16 if scale_dtype == tl.bfloat16 and fits_bfloat16 else tl.float16
    MAGIC: tl.constexpr = 0x4300 if half == tl.bfloat16 else 0x6400  # 128 or 1024, whose last bit is worth 1
    MANTISSA: tl.constexpr = half.fp_mantissa_width
    OUTPUTS: tl.constexpr = output.shape[0]
    GROUPS: tl.constexpr = INPUTS // GROUP if GROUP < INPUTS and GROUP < SIZE else 1
    group = (0 if GROUP == SIZE else block * GROUPS if GROUP <= INPUTS else block // (GROUP // INPUTS)) + tl.arange(
        0, GROUPS
    )
    at = output[:, None] + (tl.minimum(group, SIZE // GROUP - 1) if SIZE % INPUTS else group)[None, :] * scale_stride
    has_offsets: tl.constexpr = zeros is not None and zeros.dtype.element_ty == scale_dtype

    # First each code's value, less its zero. That is exact.
    pairs = _pairs(codes, high, output, block, half, MAGIC, LAYOUT, SIZE, INPUTS)
    pairs = tl.reshape(pairs, (OUTPUTS, GROUPS, INPUTS // GROUPS // 2))
    nothing = tl.full(pairs.shape, 0x80008000 - 2**32, tl.int32)  # -0
    if (zeros is None or has_offsets) and LAYOUT != "int8" and LAYOUT != "fp8":
        # Triton decodes 4-bit codes straight into a dot's registers only if a load of bytes goes into them.
        unused = tl.load((scales + output[:, None, None]).to(tl.pointer_type(tl.uint8))).to(tl.int32)
        nothing = _mask_into(unused, 0, nothing)
    POWER: tl.constexpr = (
        half.exponent_bias - 1 if LAYOUT == "fp4" else half.exponent_bias - 15 if LAYOUT == "fp8" else 0
    )
    factor = tl.full(pairs.shape, (half.exponent_bias + POWER << MANTISSA) * 0x10001, tl.int32)
    if LAYOUT == "fp4" or LAYOUT == "fp8":
        pairs = _fma(pairs, factor, nothing, half) if POWER else pairs
    elif zeros is None or has_offsets:
        pairs = _fma(pairs, factor, nothing | (MAGIC if has_offsets else MAGIC | MIDDLE) * 0x10001, half)
    else:
        pairs = _fma(
            pairs,
            factor,
            (tl.load(zeros + at).to(tl.int32) * 0x10001 + ((0x8000 + MAGIC) * 0x10001 - 2**32))[:, :, None],
            half,
        )

    scale = tl.load(scales + at)
    if scale_dtype == half:
        offset = _twice(tl.load(zeros + at))[:, :, None] ^ nothing if has_offsets else nothing
        weights = _halves(_fma(pairs, _twice(scale)[:, :, None], offset, half), half)
    else:
        weights = _halves(pairs, half).to(tl.float32) * scale.to(tl.float32)[:, :, None, None]
        if has_offsets:
            weights -= tl.load(zeros + at).to(tl.float32)[:, :, None, None]
    return tl.reshape(weights.to(dtype), (OUTPUTS, INPUTS))


def arguments(weights: Quantised, widest: int) -> dict[str, Any]:
    """Return the launch arguments that a kernel passes on to `load_weights`."""
    return {
        "scale_stride": weights.scales.stride(-2),
        "LAYOUT": weights.layout,
        "MIDDLE": middle("int8" if weights.layout == "iq4" else weights.layout),  # see `_look_up_iq4`
        "GROUP": weights.group,
        "SIZE": weights.shape[-1],
        "INPUTS": weights.block_width(widest),
    }
