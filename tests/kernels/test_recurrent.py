import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kvboost_triton.backend import registry
from kvboost_triton.backend.selfcheck import TOLERANCE, random_layer
from kvboost_triton.recurrence import ConvShape, ScanShape, StateBatch, StateUse
from tests.kernels import cases, interpreter
from tests.support.examples import examples

lengths = st.lists(st.sampled_from([1, 2, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65, 129]), min_size=1, max_size=3)
convs = st.builds(ConvShape, st.sampled_from([48, 200]), st.integers(2, 4), st.booleans(), st.booleans())
_sizes = st.sampled_from([(1, 1, 128, 32), (2, 1, 16, 16), (2, 2, 24, 40)])
scans = st.builds(lambda delta, sizes: ScanShape(delta, *sizes), st.booleans(), _sizes)
KINDS = [ConvShape(48, 4, True, True), ScanShape(True, 1, 1, 32, 16), ScanShape(False, 1, 1, 32, 16)]


def uses_of(counts, seed):
    """Each starts from zeros or its own slot, and saves at its end and at up to two other rows."""
    rng = np.random.default_rng(seed)
    uses = []
    for number, count in enumerate(counts):
        rows = {count - 1, *rng.integers(count, size=rng.integers(3)).tolist()}
        saves = [(row, 4 * number + 1 + at) for at, row in enumerate(sorted(rows))]
        uses.append(StateUse(4 * number if rng.random() < 0.7 else -1, saves))
    return uses


def run(side, shape, counts, dtype, uses, change=lambda arguments: None):
    """The outputs and all states. Slots that are no source start as NaN. "reference" computes in float64."""
    layer = random_layer(registry.load(side), shape, sum(counts), dtype, cases.DEVICE)
    change(arguments := list(layer.args))
    states = torch.full((4 * len(counts), *shape.state), torch.nan, device=cases.DEVICE)
    states[::4] = cases.random(states[::4].shape, torch.float32, 1) / 4
    if side == "reference":
        arguments = [one.double() if torch.is_tensor(one) else one for one in arguments]
    out = layer.func(*arguments, states, StateBatch.build(counts, uses, cases.to_device), **layer.keywords)
    assert out.dtype == (torch.float64 if side == "reference" else dtype)
    return out.double(), states


def assert_right(*arguments, **options):
    expected = run("reference", *arguments, **options)
    tolerance = TOLERANCE[arguments[2]]
    for side in "triton", "torch":
        torch.testing.assert_close(
            run(side, *arguments, **options), expected, atol=tolerance, rtol=tolerance, equal_nan=True
        )


@examples(50)
@given(convs | scans | scans, lengths, cases.dtypes, cases.seeds)
@example(ScanShape(True, 2, 1, 128, 64), [3, 130, 1], torch.bfloat16, 1)
def test_matches_the_recurrence(shape, counts, dtype, seed):
    assert_right(shape, counts, dtype, uses_of(counts, seed))


@pytest.mark.parametrize("shape", KINDS[1:])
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

    assert_right(KINDS[1], [70], dtype, uses_of([70], 0), change=change)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_rates_up_to_two_give_negative_eigenvalues(dtype):
    """With OLMo Hybrid's sizes of head."""

    def change(arguments):
        arguments[3] = arguments[3] / 20
        arguments[4] = 2 * arguments[4]

    assert_right(ScanShape(True, 1, 1, 96, 192), [70, 2], dtype, uses_of([70, 2], 0), change=change)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_a_convolution_as_wide_as_lfm3s(dtype):
    assert_right(ConvShape(48, 7, False, False), [33, 1, 3], dtype, uses_of([33, 1, 3], 0))


@pytest.mark.parametrize("shape", KINDS[1:])
def test_bfloat16_over_8000_tokens_with_little_decay(shape):
    def change(arguments):
        if shape.delta:
            arguments[3] /= 1000
        else:
            arguments[1] -= 4
            arguments[4] = arguments[4]._replace(A=arguments[4].A / 20)

    assert_right(shape, [8000], torch.bfloat16, uses_of([8000], 3), change=change)


def test_the_twins_match_transformers():
    from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
    from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn, torch_chunk_gated_delta_rule

    cpu = torch.device("cpu")
    batch = StateBatch.build([20], [StateUse()])
    conv, delta, scan = (random_layer(registry.load("reference"), shape, 20, torch.float32, cpu) for shape in KINDS)
    (x, weight, bias) = conv.args
    (values, dt, B, C, (A, D, dt_bias, _)) = scan.args
    expected = [
        causal_conv1d_fn(x.T[None], weight, bias, activation="silu")[0].T,
        torch_chunk_gated_delta_rule(*(one[None] for one in delta.args), use_qk_l2norm_in_kernel=True)[0][0],
        mamba2_chunk_scan(values[None], dt[None], A, B[None], C[None], 8, D=D, dt_bias=dt_bias, dt_softplus=True)[0],
    ]
    got = [layer(torch.zeros(1, *shape.state), batch) for layer, shape in zip((conv, delta, scan), KINDS, strict=True)]
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("shape", KINDS)
def test_a_sequence_that_is_not_finite_spoils_no_other(shape):
    def change(arguments):
        for rows in arguments[:1] if isinstance(shape, ConvShape) else arguments[:4]:
            rows[15] = torch.nan

    out, states = run(
        "triton", shape, [10, 10, 10], torch.float16, [StateUse(-1, [(9, n + 1)]) for n in range(3)], change
    )
    assert out.view(3, -1).isfinite().all(1).tolist() == [True, False, True]
    assert states[[1, 3]].isfinite().all()


@pytest.mark.skipif(not registry.interpreting(), reason="counts the interpreter's loads")
@pytest.mark.parametrize("shape", KINDS[1:])
def test_a_decode_reads_its_state_once_and_no_other(shape):
    states = torch.zeros(4, *shape.state)
    batch = StateBatch.build([1, 3], [StateUse(2, [(0, 1)]), StateUse(0, [(0, 3)])])
    with interpreter.counting_reads(states) as reads:
        random_layer(registry.load("triton"), shape, 4, torch.float16, cases.DEVICE)(states, batch)
    assert [np.unique(one).tolist() for one in reads] == [[1], [0], [1], [0]]


@pytest.mark.parametrize("side", ["triton", "reference"])
@pytest.mark.parametrize("shape", KINDS)
def test_what_does_not_fit_is_refused(side, shape):
    layer = random_layer(registry.load(side), shape, 3, torch.float32, cases.DEVICE)
    states = torch.zeros(2, *shape.state)
    for pool, count, use, cause in (
        (states.half(), 3, StateUse(), "fp32 states"),
        (states, 4, StateUse(), "batch has 4"),
        (states, 3, StateUse(2), "past the pool"),
        (states, 3, StateUse(0, [(2, 0)]), "starts from"),
        (states, 3, StateUse(0, [(3, 1)]), "cannot have the saves"),
    ):
        with pytest.raises(ValueError, match=cause):
            layer(pool, StateBatch.build([count], [use]))
    with pytest.raises(ValueError, match="expected"):
        layer.func(layer.args[0][None], *layer.args[1:], states, StateBatch.build([3], [StateUse()]))
