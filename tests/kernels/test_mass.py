import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kvboost_triton.kernels import mass as kernels
from kvboost_triton.reference import mass as reference
from kvboost_triton.reference.attention import paged_attention
from tests.support.examples import examples
from tests.support.kernels import cases


@examples(30)
@given(
    positions=cases.query_positions(200),
    heads=cases.head_counts,
    head_size=cases.head_sizes,
    dtype=cases.dtypes,
    window=st.sampled_from([None, 8, 70]),
    softcap=st.sampled_from([None, 2.0]),
    page_size=st.sampled_from([1, 16]),
    layout=st.sampled_from(cases.LAYOUTS),
)
@example([198, 199], (9, 3), 64, torch.float16, 8, None, 16, "packed")
def test_matches_the_reference(positions, heads, head_size, dtype, window, softcap, page_size, layout):
    case = cases.Paged([positions[-12:]], heads, head_size, dtype, window, page_size)
    q, k, v, batch = case.exact()
    options = {**case.options, "softcap": softcap}
    lse = paged_attention(q, k, v, batch, return_lse=True, **options)[1]
    expected = reference.attention_mass(q, k, lse, batch, **options)
    # Every query's weights add up to one.
    torch.testing.assert_close(expected.sum(1), expected.new_full(heads[1:], len(q) * heads[0] // heads[1]))
    lse = lse.to(case.q.device, torch.float32).contiguous()
    got = kernels.attention_mass(cases.laid_out(case.q, layout), case.pool[0], lse, case.batch, **options)
    torch.testing.assert_close(got.cpu().double(), expected, atol=1e-6, rtol=2e-5)
