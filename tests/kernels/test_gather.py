import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvboost_triton.kernels import gather as kernels
from kvboost_triton.reference import gather as reference
from tests.kernels import cases


@settings(max_examples=30)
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
