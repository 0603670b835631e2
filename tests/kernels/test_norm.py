"""RMSNorm, alone and after a residual sum."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.backend import registry
from tests.support.examples import examples
from tests.support.kernels import cases
from tests.support.kernels.cases import assert_near

KERNELS = registry.load("triton")
REFERENCE = registry.load("torch")


@examples(30)
@given(
    rows=st.integers(1, 9),
    heads=st.integers(1, 5),
    size=st.sampled_from([8, 64, 80, 576, 3584]),
    scale=st.sampled_from([1e-3, 1, 5000]),
    offset=st.sampled_from([0.0, 1.0]),
    layout=st.sampled_from([*cases.LAYOUTS, "every other"]),
    dtype=cases.dtypes,
)
def test_rms_norm(rows, heads, size, scale, offset, layout, dtype):
    x = cases.random((rows, heads, size), dtype, 0) * scale
    weight = cases.random((size,), dtype, 1)
    expected = torch.rms_norm(x.cpu().double(), (size,), weight.cpu().double() + offset, 1e-5)
    for side in KERNELS, REFERENCE:
        assert_near(side.rms_norm(cases.laid_out(x, layout)[None], weight, 1e-5, offset)[0], expected, dtype)


@examples(12)
@given(rows=st.integers(1, 5), size=st.sampled_from([8, 576, 3584]), dtype=cases.dtypes)
def test_add_rms_norm(rows, size, dtype):
    (x, residual) = cases.random((2, 1, rows, size), dtype, 0)
    weight = cases.random((size,), dtype, 1)
    expected = torch.rms_norm((x + residual).cpu().double(), (size,), weight.cpu().double() + 1, 1e-5)
    for side in KERNELS, REFERENCE:
        total, normed = side.add_rms_norm(x, residual, weight, 1e-5, 1.0)
        assert torch.equal(total, x + residual)
        assert_near(normed, expected, dtype)


def test_shapes_that_do_not_fit_are_refused():
    x = cases.random((3, 2, 64), torch.float16, 0)
    with pytest.raises(ValueError, match="a weight for each column"):
        KERNELS.rms_norm(x, x[0, 0, :9], 1e-5)
