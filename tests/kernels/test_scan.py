"""The gated delta rule and Mamba-2's scan."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kvboost_triton.backend import registry
from kvboost_triton.backend.selfcheck import random_layer
from kvboost_triton.recurrence import ScanShape, StateBatch, StateUse
from tests.support.examples import examples
from tests.support.kernels import cases, interpreter
from tests.support.kernels.recurrent_cases import (
    assert_misfits_are_refused,
    assert_nan_stays_in_its_sequence,
    assert_right,
    lengths,
    uses_of,
)

_sizes = st.sampled_from([(1, 1, 128, 32), (2, 1, 16, 16), (2, 2, 24, 40)])
scans = st.builds(lambda delta, sizes: ScanShape(delta, *sizes), st.booleans(), _sizes)
KINDS = [ScanShape(True, 1, 1, 32, 16), ScanShape(False, 1, 1, 32, 16)]


@examples(34)
@given(scans, lengths, cases.dtypes, cases.seeds)
@example(ScanShape(True, 2, 1, 128, 64), [3, 130, 1], torch.bfloat16, 1)
def test_matches_the_recurrence(shape, counts, dtype, seed):
    assert_right(shape, counts, dtype, uses_of(counts, seed))


@pytest.mark.parametrize("shape", KINDS)
@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("decays", [[0.0], [-1e-6], [-1e4], [-1e4, -1e-3, -0.1, -80, 0]])
def test_very_weak_and_very_strong_decay(shape, dtype, decays):
    def change(arguments):
        decay = torch.tensor(decays, device=cases.DEVICE).repeat(100)[:100, None]
        if shape.delta:
            arguments[3] = decay
        else:  # its step sets the decay too, so the step is what varies
            arguments[1] = (2 * (decay < -1) - 4.0).to(dtype)
            arguments[4] = arguments[4]._replace(A=decay.min()[None], limits=(0.001, 0.1))

    assert_right(shape, [99, 1], dtype, uses_of([99, 1], 0), change=change)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_the_same_key_over_and_over(dtype):
    """The hard case for the triangular system, whose powers are then huge."""

    def change(arguments):
        arguments[1][:] = arguments[1][0].clone()
        arguments[3][:] = 0
        arguments[4][:] = 1

    assert_right(KINDS[0], [70], dtype, uses_of([70], 0), change=change)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_rates_up_to_two_give_negative_eigenvalues(dtype):
    """With OLMo Hybrid's sizes of head."""

    def change(arguments):
        arguments[3] = arguments[3] / 20
        arguments[4] = 2 * arguments[4]

    assert_right(ScanShape(True, 1, 1, 96, 192), [70, 2], dtype, uses_of([70, 2], 0), change=change)


@pytest.mark.parametrize("shape", KINDS)
def test_bfloat16_over_8000_tokens_with_little_decay(shape):
    def change(arguments):
        if shape.delta:
            arguments[3] /= 1000
        else:
            arguments[1] -= 4
            arguments[4] = arguments[4]._replace(A=arguments[4].A / 20)

    assert_right(shape, [8000], torch.bfloat16, uses_of([8000], 3), change=change)


def test_the_references_match_transformers():
    from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    cpu = torch.device("cpu")
    batch = StateBatch.build([20], [StateUse()])
    delta, scan = (random_layer(registry.load("reference"), shape, 20, torch.float32, cpu) for shape in KINDS)
    (values, dt, B, C, (A, D, dt_bias, _)) = scan.args
    expected = [
        torch_chunk_gated_delta_rule(*(one[None] for one in delta.args), use_qk_l2norm_in_kernel=True)[0][0],
        mamba2_chunk_scan(values[None], dt[None], A, B[None], C[None], 8, D=D, dt_bias=dt_bias, dt_softplus=True)[0],
    ]
    got = [layer(torch.zeros(1, *shape.state), batch) for layer, shape in zip((delta, scan), KINDS, strict=True)]
    torch.testing.assert_close(got, expected)


@pytest.mark.skipif(not registry.interpreting(), reason="counts the interpreter's loads")
@pytest.mark.parametrize("shape", KINDS)
def test_a_decode_reads_its_state_once_and_no_other(shape):
    states = torch.zeros(4, *shape.state)
    batch = StateBatch.build([1, 3], [StateUse(2, [(0, 1)]), StateUse(0, [(0, 3)])])
    with interpreter.counting_reads(states) as reads:
        random_layer(registry.load("triton"), shape, 4, torch.float16, cases.DEVICE)(states, batch)
    assert [np.unique(one).tolist() for one in reads] == [[1], [0], [1], [0]]


@pytest.mark.parametrize("shape", KINDS)
def test_a_sequence_that_is_not_finite_spoils_no_other(shape):
    assert_nan_stays_in_its_sequence(shape)


@pytest.mark.parametrize("side", ["triton", "reference"])
@pytest.mark.parametrize("shape", KINDS)
def test_what_does_not_fit_is_refused(side, shape):
    assert_misfits_are_refused(side, shape)
