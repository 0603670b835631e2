import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.kernels import kv_write as kernels
from kvboost_triton.reference import kv_write as reference
from tests.support.examples import examples
from tests.support.kernels import cases


@examples(40)
@given(
    padding=st.lists(st.booleans(), min_size=1, max_size=50),
    kv_heads=st.integers(1, 4),
    head_size=cases.head_sizes,
    dtype=cases.dtypes,
    layouts=st.tuples(*[st.sampled_from([*cases.LAYOUTS, "every other"])] * 2),
    seed=cases.seeds,
)
def test_writes_the_named_slots_and_no_others(padding, kv_heads, head_size, dtype, layouts, seed):
    rows = cases.random((2, len(padding), kv_heads, head_size), dtype, seed)
    slots = np.where(padding, -1, np.random.default_rng(seed).permutation(64)[: len(padding)])
    expected = rows.new_full((2, 4, 16, kv_heads, head_size), torch.nan)
    for row, slot in enumerate(slots):
        if slot >= 0:
            expected[:, slot // 16, slot % 16] = rows[:, row]
    for write in kernels.kv_write, reference.kv_write:
        pool = torch.full_like(expected, torch.nan)
        write(*map(cases.laid_out, rows, layouts), *pool, cases.on_device(slots))
        torch.testing.assert_close(pool, expected, atol=0, rtol=0, equal_nan=True)


def test_offsets_past_2_to_the_31():
    pool = cases.huge_pool(((1 << 20) + 2, 16, 1, 128), torch.float16)
    k, v = cases.random((2, 1, 1, 128), torch.float16, 0)
    kernels.kv_write(k, v, pool[:-1], pool[1:], cases.on_device([(1 << 24) + 5]))
    assert torch.equal(pool[-2:, 5], torch.cat([k, v]))


def test_rows_that_do_not_fit_are_refused():
    k = cases.random((3, 2, 64), torch.float16, 0)
    pool = cases.random((2, 4, 16, 2, 64), torch.float16, 0)
    with pytest.raises(ValueError, match="2 slots do not fit"):
        kernels.kv_write(k, k, *pool, cases.on_device([0, 1]))
    with pytest.raises(ValueError, match="contiguous"):
        kernels.kv_write(k, k, *pool[:, ::2], cases.on_device([0, 1, 2]))
