"""The gated activation."""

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
    rows=st.integers(1, 5),
    size=st.sampled_from([1, 96, 1024, 2500]),
    scale=st.sampled_from([1, 30]),
    kind=st.sampled_from(["silu", "gelu_tanh"]),
    dtype=cases.dtypes,
)
def test_gated_activation(rows, size, scale, kind, dtype):
    both = cases.random((1, rows, 2 * size), dtype, 0)
    both[..., :size] *= scale
    expected = REFERENCE.gated_activation(*both.cpu().double().chunk(2, dim=-1), kind)
    for side in KERNELS, REFERENCE:
        assert_near(side.gated_activation(*both.chunk(2, dim=-1), kind), expected, dtype)


def test_shapes_that_do_not_fit_are_refused():
    x = cases.random((3, 2, 64), torch.float16, 0)
    with pytest.raises(ValueError, match="one shape"):
        KERNELS.gated_activation(x, x[1:])
