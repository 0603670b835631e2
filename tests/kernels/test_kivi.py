import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.backend import registry
from kvboost_triton.kernels import kivi as kernels
from kvboost_triton.packing import GROUP, Record
from kvboost_triton.reference import kivi as reference
from kvboost_triton.reference.gather import paged_gather
from kvboost_triton.rotation import Frequencies
from tests.support.examples import examples
from tests.support.kernels import cases

BOTH = kernels, reference


def frequencies(half, layers=1, turning=True):
    return Frequencies([turning * 1e4 ** -np.linspace(0, 1, half)] * layers, cases.to_device)


def round_trip(pool, slots, bits, packer=kernels, unpacker=kernels, cos_sin=None, shift=0):
    """Returns a pool of NaN but for the slots. Token i counts as standing at position i."""
    layers, _, _, _, kv_heads, head_size = pool.shape
    slots = cases.on_device(np.pad(slots, (0, -len(slots) % GROUP), constant_values=-1))
    cos_sin = cos_sin or frequencies(head_size // 2, layers, False)
    positions = cases.on_device(range(len(slots)))
    size = (len(slots) // GROUP, layers, kv_heads, Record.of(head_size, bits).size)
    packed = pool.new_full(size, 0xFF, dtype=torch.uint8)
    target = torch.full_like(pool, torch.nan)
    packer.quantise(pool, slots, packed, cos_sin.rotation(-positions), bits)
    unpacker.dequantise(packed, target, slots, cos_sin.rotation(positions + shift), bits)
    return target


def spans(x, dim):
    """The range of each element's group of 32 along a dimension."""
    groups = x.split(GROUP, dim)
    return torch.cat([(group.amax(dim, True) - group.amin(dim, True)).expand_as(group) for group in groups], dim)


@examples(30)
@given(
    tokens=st.integers(1, 64),
    head_size=st.sampled_from([16, *cases.HEAD_SIZES, 288, 512]),
    dtype=cases.dtypes,
    bits=st.sampled_from([4, 8]),
    sides=st.sampled_from([BOTH, BOTH[::-1], (kernels, kernels)]),
    seed=cases.seeds,
)
def test_each_value_is_within_half_a_step_of_its_own_group(tokens, head_size, dtype, bits, sides, seed):
    slots = np.random.default_rng(seed).permutation(80)[:tokens]
    kv = cases.random((2, 2, tokens, 2, head_size), dtype, seed)
    kv[:, 0, :, :, 3] *= 100  # a wide channel must not cost the other keys anything, nor a wide token the other values
    kv[:, 1, 0] *= 100
    pool = kv.new_full((2, 2, 5, 16, 2, head_size), torch.nan)
    pool.flatten(2, 3)[:, :, slots] = kv
    target = round_trip(pool, slots, bits, *sides)
    assert target.isfinite().equal(pool.isfinite())
    kv = kv.cpu().double()
    got = target.flatten(2, 3)[:, :, slots].cpu().double()
    widths = torch.stack([spans(kv[:, 0], 1), spans(kv[:, 1], 3)], dim=1)
    # The zero is stored to 12 bits and the step to 5, and the result is rounded to the dtype.
    half_steps = (widths + (kv.abs() + widths) * 2**-11) / (2**bits - 1) * (1 + 2**-4) / 2
    assert ((got - kv).abs() <= half_steps + (kv.abs() + half_steps) * torch.finfo(dtype).eps).all()


@examples(15)
@given(cases.head_sizes, st.sampled_from([2, 4, 8]), st.sampled_from([4, 8]), st.sampled_from([0, -5, 100_000]))
def test_turning_is_fused_as_the_gather_does_it(head_size, fraction, bits, shift):
    pool = cases.random((1, 2, 3, 16, 1, head_size), torch.float32, 0)
    cos_sin = frequencies(head_size // fraction)
    slots = cases.on_device(range(48))
    in_place = round_trip(pool, range(48), bits, reference, reference, cos_sin)
    expected = torch.empty_like(pool)
    paged_gather(in_place, slots, expected, slots, cos_sin.rotation(slots * 0 + shift))
    torch.testing.assert_close(round_trip(pool, range(48), bits, reference, kernels, cos_sin, shift), expected)
    # The two packers may round a near tie differently, and no more than that.
    differences = (round_trip(pool, range(48), bits, kernels, reference, cos_sin) - in_place).abs()
    assert (differences > 1e-5).double().mean() < 0.01


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("side", BOTH)
class TestHardValues:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_constants_come_back_exactly(self, dtype, side, bits):
        pool = cases.random((1, 2, 2, 16, 1, 80), dtype, 0)
        pool[:, 0], pool[:, 1] = pool[:, 0, :1, :1].clone(), pool[:, 1, ..., :1].clone()
        pool[:, 0, ..., 5] = 0
        assert round_trip(pool, range(32), bits, side, side).equal(pool)

    def test_a_huge_bias_under_rope_costs_little(self, side, bits):
        pool = cases.random((1, 2, 2, 16, 1, 128), torch.float32, 0)
        cos_sin = frequencies(64)
        slots = range(32)
        pool[:, 0, ..., 2::16] += 400
        on_device = cases.on_device(slots)
        paged_gather(pool, on_device, pool, on_device, cos_sin.rotation(on_device))
        errors = [
            (round_trip(pool, slots, bits, side, side, rotation) - pool).abs().max() for rotation in (cos_sin, None)
        ]
        assert errors[0] < 6 / (2**bits - 1) < errors[1] / 20

    @pytest.mark.parametrize(("dtype", "largest"), [(torch.bfloat16, 1e30), (torch.float16, 65504)])
    def test_the_largest_values_stay_finite(self, dtype, largest, side, bits):
        pool = (cases.random((1, 2, 2, 16, 1, 64), torch.float32, 0).clamp(-1, 1) * largest).to(dtype)
        errors = (round_trip(pool, range(32), bits, side, side).double() - pool.double()).abs()
        assert errors.max() <= largest * (1.07 / (2**bits - 1) + torch.finfo(dtype).eps)


@pytest.mark.parametrize("head_size", cases.HEAD_SIZES)
def test_sizes_against_fp16(head_size):
    fp16 = 2 * GROUP * head_size * 2
    assert fp16 / Record.of(head_size, 8).size >= 1.7
    assert fp16 / Record.of(head_size, 4).size >= 3.1


@pytest.mark.skipif(not registry.interpreting(), reason="counts the interpreter's loads")
@pytest.mark.parametrize("bits", [4, 8])
def test_each_byte_is_read_once(bits):
    from tests.support.kernels.interpreter import counting_reads

    pool = cases.random((2, 2, 4, 16, 2, 80), torch.float16, 0)
    slots = cases.on_device(range(64))
    record = Record.of(80, bits)
    rotation = frequencies(16, 2).rotation(slots)
    packed = pool.new_zeros((2, 2, 2, record.size), dtype=torch.uint8)
    with counting_reads(pool) as counts:
        kernels.quantise(pool, slots, packed, rotation, bits)
    assert (counts == 1).all()
    with counting_reads(packed) as counts:
        kernels.dequantise(packed, pool, slots, rotation, bits)
    assert (counts[..., : record.key_scales] == 1).all()
    assert (counts[..., record.key_scales :].reshape(-1, 4) == [1, 0, 0, 0]).all()  # as int32


def test_offsets_past_2_to_the_31():
    pool = cases.huge_pool((2, 2, (1 << 18) + 1, 16, 1, 128), torch.float16)
    slot = 1 << 22
    pool[:, :, -1, 0] = 3
    read, write = (cases.on_device([first] + [-1] * 31) for first in (slot, slot + 9))
    packed = pool.new_zeros((1, 2, 1, Record.of(128, 4).size), dtype=torch.uint8)
    rotation = frequencies(64, 2, False).rotation(read)
    kernels.quantise(pool, read, packed, rotation, 4)
    kernels.dequantise(packed, pool, write, rotation, 4)
    assert (pool[:, :, -1, 9] == 3).all()


@pytest.mark.parametrize("side", BOTH)
def test_keys_that_pair_neighbouring_channels_are_turned_so(side):
    pool = cases.random((1, 2, 2, 16, 1, 40), torch.float32, 0)
    cos_sin = Frequencies([np.ones(4)], cases.to_device, True)
    expected = pool.clone()
    slots = cases.on_device(range(32))
    paged_gather(pool, slots, expected, slots, cos_sin.rotation(slots * 0 + 5))
    torch.testing.assert_close(
        round_trip(pool, np.arange(32), 8, side, side, cos_sin, shift=5), expected, atol=0.03, rtol=0
    )
