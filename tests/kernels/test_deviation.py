import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.kernels import deviation as kernels
from kvboost_triton.reference import deviation as reference
from tests.support.examples import examples
from tests.support.kernels import cases

layouts = st.sampled_from([*cases.LAYOUTS, "every other"])


@examples(30)
@given(st.integers(1, 40), st.integers(1, 4), cases.head_sizes, cases.dtypes, layouts, st.booleans(), cases.seeds)
def test_matches_the_reference(rows, kv_heads, head_size, dtype, layout, cosine, seed):
    fresh = cases.random((rows, kv_heads, head_size), dtype, seed)
    slots = np.random.default_rng(seed).permutation(48)[:rows]
    pages = fresh.new_full((3, 16, kv_heads, head_size), torch.nan)
    pages.flatten(0, 1)[slots] = fresh + cases.random(fresh.shape, dtype, seed + 1)
    slots[3::4] = -1
    got = kernels.deviation(cases.laid_out(fresh, layout), pages, cases.on_device(slots), cosine=cosine)
    expected = reference.deviation(fresh.cpu().double(), pages.cpu().double(), torch.tensor(slots), cosine=cosine)
    torch.testing.assert_close(got.cpu().double(), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("deviation", [kernels.deviation, reference.deviation])
def test_known_values(deviation):
    pages = cases.random((1, 16, 1, 64), torch.float32, 0).zero_()
    fresh = cases.random((3, 1, 64), torch.float32, 0)
    pages[0, :2, 0, 0] = 3
    fresh.zero_()[:2, 0, :2] = fresh.new_tensor([[0, 4], [6, 0]])
    slots = cases.on_device([0, 1, 2])
    assert deviation(fresh, pages, slots).tolist() == [25, 9, 0]
    assert deviation(fresh, pages, slots, cosine=True).tolist() == pytest.approx([1, 0, 1], abs=1e-6)


def test_offsets_past_2_to_the_31():
    pages = cases.huge_pool(((1 << 20) + 1, 16, 1, 128), torch.float16)
    pages[-1, 3] = 2
    assert kernels.deviation(pages.new_zeros((1, 1, 128)), pages, cases.on_device([(1 << 24) + 3])).item() == 512
