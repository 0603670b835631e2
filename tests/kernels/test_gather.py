import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.backend.selfcheck import TOLERANCE
from kvboost_triton.kernels import gather as kernels
from kvboost_triton.reference import gather as reference
from kvboost_triton.rotation import Frequencies
from tests.support.examples import examples
from tests.support.kernels import cases


@examples(30)
@given(st.integers(1, 24), st.integers(1, 3), cases.head_sizes, cases.dtypes, st.booleans(), cases.seeds)
def test_copies_the_named_slots_and_no_others(tokens, kv_heads, head_size, dtype, in_place, seed):
    source = cases.random((2, 2, 3, 16, kv_heads, head_size), dtype, seed)
    read, write = np.random.default_rng(seed).permutation(48)[: 2 * tokens].reshape(2, -1)
    before = source if in_place else source.new_full((2, 2, 5, 16, kv_heads, head_size), torch.nan)
    expected = before.clone()
    for one, other in zip(read, write, strict=True):
        expected[:, :, other // 16, other % 16] = source[:, :, one // 16, one % 16]
    for gather in kernels.paged_gather, reference.paged_gather:
        target = before.clone()
        gather(target if in_place else source, cases.on_device(read), target, cases.on_device(write))
        torch.testing.assert_close(target, expected, atol=0, rtol=0, equal_nan=True)


def test_offsets_past_2_to_the_31():
    pool = cases.huge_pool((2, 2, (1 << 18) + 1, 16, 1, 128), torch.float16)
    pool[:, :, -1, 3] = token = cases.random((2, 2, 1, 128), torch.float16, 0)
    kernels.paged_gather(pool, cases.on_device([(1 << 22) + 3]), pool, cases.on_device([(1 << 22) + 9]))
    assert torch.equal(pool[:, :, -1, 9], token)


@examples(30)
@given(
    st.integers(1, 24),
    st.sampled_from([*cases.HEAD_SIZES, 288, 512]),
    st.sampled_from([2, 4, 8]),
    cases.dtypes,
    st.booleans(),
    cases.seeds,
)
def test_turns_keys_as_complex_numbers_do(tokens, head_size, fraction, dtype, interleaved, seed):
    half = head_size // fraction
    rng = np.random.default_rng(seed)
    layers = np.array([base ** -np.linspace(0, 1, half) for base in (1e4, 1e6, 1e4)])
    layers[2] = 0
    shifts = rng.choice([0, 1, -7, 129, 100_000, -100_000], tokens)
    source = cases.random((3, 2, 3, 16, 2, head_size), dtype, seed)
    read, write = rng.permutation(48)[: 2 * tokens].reshape(2, -1)

    moved = source.flatten(2, 3)[:, :, read].cpu().double()
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    turned = torch.complex(moved[:, 0, ..., real], moved[:, 0, ..., imaginary])
    turned *= torch.from_numpy(np.exp(1j * layers[:, None, None] * shifts[:, None, None]))
    moved[:, 0, ..., real] = turned.real
    moved[:, 0, ..., imaginary] = turned.imag
    rotation = Frequencies(layers, cases.to_device, interleaved).rotation(cases.on_device(shifts))
    for gather in kernels.paged_gather, reference.paged_gather:
        target = torch.full_like(source, torch.nan)
        gather(source, cases.on_device(read), target, cases.on_device(write), rotation)
        got = target.flatten(2, 3)[:, :, write].cpu().double()
        torch.testing.assert_close(got, moved, atol=TOLERANCE[dtype], rtol=0)
        assert got[2].equal(moved[2])
        assert got[:, 1].equal(moved[:, 1])
        assert target.isfinite().sum() == got.numel()


def test_to_and_from_rows_with_tokens_outermost():
    pool = cases.random((3, 2, 2, 16, 2, 80), torch.float16, 0)
    slots = cases.on_device([30, 2, 17])
    rows = pool.new_full((3, 1, 3, 2, 2, 80), torch.nan)
    target = torch.full_like(pool, torch.nan)
    kernels.paged_gather(pool, slots, rows.permute(2, 3, 0, 1, 4, 5), cases.on_device([0, 1, 2]))
    assert rows[:, 0].equal(pool.flatten(2, 3)[:, :, slots].movedim(2, 0))
    kernels.paged_gather(rows.permute(2, 3, 0, 1, 4, 5), cases.on_device([0, 1, 2]), target, slots)
    assert target.flatten(2, 3)[:, :, slots].equal(pool.flatten(2, 3)[:, :, slots])
