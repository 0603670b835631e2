import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.backend import registry
from kvboost_triton.backend.selfcheck import TOLERANCE
from kvboost_triton.kernels.lora import add_lora
from kvboost_triton.lowrank import Factors
from kvboost_triton.reference import lora as reference
from tests.support import tiny
from tests.support.examples import examples


def stacked(ranks, inputs, widths, dtype):
    """`ranks` has one for each slot and projection."""
    pairs = [
        [
            ((torch.randn(inputs, rank) / inputs**0.5).to(dtype), (torch.randn(rank, width) / rank**0.5 / 2).to(dtype))
            if rank
            else None
            for rank, width in zip(slot, widths, strict=False)
        ]
        for slot in ranks
    ]
    return pairs, Factors.stack(pairs, widths, lambda tensor: tensor.to(tiny.DEVICE))


@examples(30)
@given(
    st.lists(st.tuples(*[st.sampled_from([0, 1, 16, 19])] * 3), max_size=4),
    st.sampled_from([24, 128, 520]),
    st.sampled_from([(40,), (130, 16), (64, 7, 7)]),
    st.lists(st.integers(-1, 5), min_size=1, max_size=35),
    st.sampled_from(list(TOLERANCE)),
)
def test_each_row_gets_its_own_adapter(ranks, inputs, widths, slots, dtype):
    torch.manual_seed(0)
    pairs, factors = stacked([(4, 0, 33), *ranks], inputs, widths, dtype)
    x = torch.randn(len(slots), inputs).to(dtype)
    before = (torch.randn(len(slots), sum(widths)) / 2).to(dtype)
    expected = before.double()
    for row, slot in enumerate(slots):
        for part, pair in zip(expected[row].split(widths), pairs[slot] if 0 <= slot < len(pairs) else (), strict=False):
            part += x[row].double() @ pair[0].double() @ pair[1].double() if pair else 0
    for side in add_lora, reference.add_lora:
        out = before.to(tiny.DEVICE, copy=True)
        side(out, x.to(tiny.DEVICE), torch.tensor(slots, dtype=torch.int32, device=tiny.DEVICE), factors)
        torch.testing.assert_close(out.cpu().double(), expected, atol=2 * TOLERANCE[dtype], rtol=0)


def test_a_row_that_is_not_finite_harms_no_other():
    _, factors = stacked([(4,), (4,)], 32, (16,), torch.float32)
    x = torch.ones(4, 32, device=tiny.DEVICE)
    out = torch.zeros(4, 16, device=tiny.DEVICE)
    x[0] = x[3] = torch.nan
    add_lora(out, x, torch.tensor([0, 0, 1, -1], dtype=torch.int32, device=tiny.DEVICE), factors)
    assert out.isfinite().all(1).tolist() == [False, True, True, True]


@pytest.mark.skipif(not registry.interpreting(), reason="only the interpreter counts reads")
def test_a_tile_reads_its_adapters_once_and_no_others():
    from tests.support.kernels.interpreter import counting_reads

    _, factors = stacked([(8,)] * 3, 512, (200,), torch.float16)
    x = torch.ones(16, 512).half()
    slots = torch.tensor([2, 0] * 8, dtype=torch.int32)
    with counting_reads(factors.down[0]) as down, counting_reads(factors.up) as up:
        add_lora(torch.zeros(16, 200).half(), x, slots, factors)
    for reads in down, up:
        assert reads.min(1).tolist() == reads.max(1).tolist() == [1] * 8 + [0] * 8 + [1] * 8


def test_what_does_not_fit_is_refused():
    _, factors = stacked([(4,)], 32, (16,), torch.float32)
    with pytest.raises(ValueError, match="rows of 32 inputs and of 16 outputs"):
        add_lora(torch.zeros(2, 16), torch.zeros(2, 31), torch.zeros(2, dtype=torch.int32), factors)
