"""The causal convolution of recurrent layers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.backend import registry
from kvboost_triton.backend.selfcheck import random_layer
from kvboost_triton.recurrence import ConvShape, StateBatch, StateUse
from tests.support.examples import examples
from tests.support.kernels import cases
from tests.support.kernels.recurrent_cases import (
    assert_misfits_are_refused,
    assert_nan_stays_in_its_sequence,
    assert_right,
    lengths,
    uses_of,
)

convs = st.builds(ConvShape, st.sampled_from([48, 200]), st.integers(2, 4), st.booleans(), st.booleans())
SHAPE = ConvShape(48, 4, True, True)


@examples(17)
@given(convs, lengths, cases.dtypes, cases.seeds)
def test_matches_the_definition(shape, counts, dtype, seed):
    assert_right(shape, counts, dtype, uses_of(counts, seed))


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_a_convolution_as_wide_as_lfm3s(dtype):
    assert_right(ConvShape(48, 7, False, False), [33, 1, 3], dtype, uses_of([33, 1, 3], 0))


def test_the_reference_matches_transformers():
    from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn

    conv = random_layer(registry.load("reference"), SHAPE, 20, torch.float32, torch.device("cpu"))
    x, weight, bias = conv.args
    got = conv(torch.zeros(1, *SHAPE.state), StateBatch.build([20], [StateUse()]))
    torch.testing.assert_close(got, causal_conv1d_fn(x.T[None], weight, bias, activation="silu")[0].T)


def test_a_sequence_that_is_not_finite_spoils_no_other():
    assert_nan_stays_in_its_sequence(SHAPE)


@pytest.mark.parametrize("side", ["triton", "reference"])
def test_what_does_not_fit_is_refused(side):
    assert_misfits_are_refused(side, SHAPE)
