"""Sinks, chunks, latents and heads of 512, in attention and in its mass."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kvboost_triton.backend import registry
from kvboost_triton.backend.selfcheck import TOLERANCE
from kvboost_triton.batch import slots_of
from kvboost_triton.kernels import attention, mass
from kvboost_triton.reference import attention as reference
from kvboost_triton.reference import mass as reference_mass
from kvboost_triton.reference import sdpa
from tests.support.examples import examples
from tests.support.kernels import cases, interpreter

forms = st.fixed_dictionaries(
    {
        "positions": st.lists(cases.query_positions(150), min_size=1, max_size=2),
        "heads": st.sampled_from([(2, 2), (8, 1), (20, 1)]),
        "sizes": st.sampled_from([(64, 0), (512, 0), (20, 32), (288, 512), (32, 32)]),  # a plane's, and the latent's
        "dtype": cases.dtypes,
        "reach": st.sampled_from([{}, {"window": 33}, {"chunk": 7}, {"chunk": 100}, {"chunk": 48, "origin": 21}]),
        "with_sinks": st.booleans(),
        "seed": cases.seeds,
    }
)
SPLIT = {"positions": [[900], [3, 700]], "heads": (4, 1), "sizes": (20, 32), "dtype": torch.float16, "seed": 0}


def problem(positions, heads, sizes, dtype, reach, with_sinks, seed):
    case = cases.Paged(positions, heads, sizes[0], dtype, reach.get("window") or reach.get("chunk"), seed=seed)
    if sizes[1]:
        case.q = cases.random((*case.q.shape[:2], 2 * sizes[0]), dtype, seed)
    sinks = cases.random(heads[:1], dtype, seed) * 3 if with_sinks else None
    return case, sinks, {"scale": case.q.shape[2] ** -0.5, "latent": sizes[1], **reach}


def precise(tensor):
    return tensor if tensor is None else tensor.cpu().double()


@examples(40)
@given(forms)
@example({**SPLIT, "reach": {}, "with_sinks": True})
@example({**SPLIT, "reach": {"chunk": 650}, "with_sinks": True})
def test_the_kernel_and_the_fast_forms_match_the_reference(form):
    case, sinks, options = problem(**form)
    expected = reference.paged_attention(*case.exact(), sinks=precise(sinks), return_lse=True, **options)
    out, lse = attention.paged_attention(case.q, *case.pool, case.batch, sinks=sinks, return_lse=True, **options)
    torch.testing.assert_close(precise(out), expected[0], atol=TOLERANCE[case.dtype], rtol=0)
    torch.testing.assert_close(precise(lse), expected[1], atol=2e-5, rtol=1e-6)
    torch.testing.assert_close(sdpa.paged_attention(*case.exact(), sinks=precise(sinks), **options)[0], expected[0])


@examples(40)
@given(forms)
def test_the_reference_matches_the_definition(form):
    case, sinks, options = problem(**form)
    (q, k, v, batch) = case.exact()
    chunk = options.get("chunk")
    origin = options.get("origin", 0)
    out, _ = reference.paged_attention(q, k, v, batch, sinks=precise(sinks), **options)
    for row, position in enumerate(case.positions[0]):
        seen = np.arange(position + 1)[-options.get("window", position + 1) :]
        seen = seen[(seen + origin) // chunk == (position + origin) // chunk] if chunk else seen
        slots = slots_of(case.pages[0], seen, 16)
        group = case.heads[0] // case.heads[1]
        keys, values = (part.flatten(0, 1)[slots].repeat_interleave(group, 1) for part in (k, v))
        if options["latent"]:
            values = (keys := torch.cat([keys, values], 2))[..., -options["latent"] :]
        scores = (keys * q[row]).sum(-1) * options["scale"]
        weights = (scores if sinks is None else torch.cat([scores, precise(sinks)[None]])).softmax(0)[: len(seen)]
        torch.testing.assert_close(out[row], (weights[..., None] * values).sum(0))


@examples(20)
@given(forms)
def test_the_mass_matches_the_reference(form):
    case, _, options = problem(**form | {"positions": [form["positions"][0][-6:]]})
    (q, k, v, batch) = case.exact()
    _ = options.pop("origin", None)
    lse = reference.paged_attention(q, k, v, batch, return_lse=True, **options)[1]
    expected = reference_mass.attention_mass(q, k, lse, batch, v=v, **options)
    assert float(expected.sum()) == pytest.approx(lse.numel())
    lse = lse.to(case.q.device, torch.float32).contiguous()
    got = mass.attention_mass(case.q, case.pool[0], lse, case.batch, v=case.pool[1], **options)
    torch.testing.assert_close(precise(got), expected, atol=1e-6, rtol=2e-5)


@pytest.mark.skipif(not registry.interpreting(), reason="counts the interpreter's loads")
def test_a_decode_reads_each_latent_once_for_all_heads():
    case, _, options = problem([[99]], (20, 1), (288, 512), torch.float16, {}, False, 0)
    with interpreter.counting_reads(case.pool) as reads:
        attention.paged_attention(case.q, *case.pool, case.batch, **options)
    assert (reads.reshape(2, len(case.used), -1) == case.used[:, None]).all()


@pytest.mark.parametrize("side", [attention, reference, sdpa])
def test_options_that_do_not_fit_are_refused(side):
    case, _, options = problem([[9]], (4, 1), (20, 32), torch.float32, {}, False, 0)
    for wrong, cause in (
        ({"window": 4, "chunk": 4}, "not both"),
        ({"latent": 8}, "at least half"),
        ({"sinks": case.q.new_zeros(3)}, "a contiguous sink for each of 4 heads"),
    ):
        with pytest.raises(ValueError, match=cause):
            side.paged_attention(case.q, *case.pool, case.batch, **options | wrong)
