"""Every layout of quantised weights, in the product and in the experts' kernel; and the cache of experts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench import awq
from kvboost_triton import device as devices
from kvboost_triton.backend import registry
from kvboost_triton.backend.selfcheck import TOLERANCE
from kvboost_triton.moe import Activation, Experts, Slots
from kvboost_triton.quantised import BITS, Encoding, Quantised, decode
from tests.kernels import cases, interpreter
from tests.kernels.real_shapes import ENCODINGS
from tests.support.examples import examples

KERNELS = registry.load("triton")
REFERENCE = registry.load("reference")
each_encoding = pytest.mark.parametrize(
    "encoding", [*ENCODINGS, Encoding("int4", 32), Encoding("int8", 64, "points")], ids=str
)


def exact(weights):
    weights = weights._replace(weight_dtype=None)
    return weights.apply(lambda part: part.cpu().double() if part.is_floating_point() else part.cpu())


@pytest.mark.parametrize("layout", BITS)
def test_packing_keeps_every_code(layout):
    codes = torch.randint(1 << sum(BITS[layout]), (2, 5, 1024), dtype=torch.uint8)
    torch.testing.assert_close(
        Quantised.pack(layout, codes, torch.ones(2, 1, 5)).values(), decode(layout, codes), equal_nan=True
    )


@each_encoding
@examples(6)
@given(
    st.sampled_from([128, 384, 1152]), st.sampled_from([8, 72]), st.sampled_from([1, 2, 17]), cases.dtypes, cases.seeds
)
def test_unpacking_is_exact_and_the_product_matches_float64(encoding, inputs, outputs, rows, dtype, seed):
    weights = encoding.random((outputs, inputs), dtype, cases.DEVICE, seed)
    x = cases.random((rows, inputs), dtype, seed)
    plain = REFERENCE.unpack_weights(weights)
    torch.testing.assert_close(
        KERNELS.unpack_weights(weights), plain, atol=1e-7 if encoding.zeros == "offsets" else 0, rtol=0
    )
    got = KERNELS.quantised_matmul(x, weights).double()
    torch.testing.assert_close(got, x.double() @ plain.double().T, atol=2e-5, rtol=torch.finfo(dtype).eps)


@each_encoding
@examples(3)
@given(st.sampled_from([1, 17]), st.sampled_from(["first", "even", None]), st.booleans(), cases.dtypes, cases.seeds)
def test_packed_experts_in_any_slots_and_order(encoding, rows, gate, shuffled, dtype, seed):
    rng = np.random.default_rng(seed)
    sizes = [(256 if gate else 128, 384 if gate else 128), (384 if gate else 128, 128)]
    up, down = (encoding.random((4, *size), dtype, cases.DEVICE, seed) for size in sizes)
    extras = [*(rng.random((3, size[1])).argsort() for size in sizes), rng.permutation(4)[:3].astype(np.int32)]
    x = cases.random((rows, sizes[0][1]), dtype, seed) / 2
    chosen = rng.random((rows, 3)).argsort()[:, :2].copy()

    def mix(side, x, up, down, send):
        experts = Experts(up, down, None, None, Activation(gate=gate), *(map(send, extras) if shuffled else ()))
        return side.mix_experts(x, send(chosen), None, experts).cpu().double()

    expected = mix(REFERENCE, x.cpu().double(), exact(up), exact(down), torch.from_numpy)
    torch.testing.assert_close(mix(KERNELS, x, up, down, cases.to_device), expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.skipif(not registry.interpreting(), reason="counts the interpreter's loads")
@each_encoding
def test_each_weight_byte_is_read_once_up_to_16_rows(encoding):
    x = cases.random((16, 256), torch.float16, 0)
    stack = encoding.random((2, 256, 256), torch.float16, cases.DEVICE)
    weights = stack.apply(lambda part: part[0])
    chosen = torch.zeros((16, 1), dtype=torch.int64)
    for words in (part for part in (stack.codes, stack.high) if part is not None):
        with interpreter.counting_reads(words) as reads:
            KERNELS.quantised_matmul(x, weights)
            KERNELS.mix_experts(
                x, chosen + 1, None, Experts(stack, stack.apply(torch.clone), activation=Activation(gate=None))
            )
        assert (reads == 1).all()


steps = st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 20]), cases.seeds)


@examples(15)
@given(st.sampled_from([(5, 5), (8, 13)]), st.lists(steps, max_size=8), st.sampled_from([0, 2**31 - 3]))
def test_the_cache_matches_its_twin_and_holds_what_was_chosen(sizes, steps, clock):
    (count, room) = sizes
    hosts = []
    for size in 64, 20032, 128:
        hosts.append(devices.pinned(count * size, cases.DEVICE).view(count, size).random_())
    ours, theirs = caches = [Slots.empty(room, 20032, 3, count, cases.DEVICE) for _ in range(2)]
    for slots in caches:
        slots.records.zero_()
        slots.counters[0].fill_(clock)
        slots.used.add_(clock)
    for layer, rows, seed in steps:
        rng = np.random.default_rng(seed)
        chosen = cases.to_device(rng.integers(-1, count + 1, (rows, 2)))
        live = cases.on_device(rng.integers(-1, 9, rows))
        KERNELS.fetch_experts(chosen, live, hosts[layer], ours, layer)
        REFERENCE.fetch_experts(chosen, live, hosts[layer], theirs, layer)
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        for expert in set(chosen[live >= 0].flatten().tolist()) & set(range(count)):
            assert torch.equal(
                ours.records[ours.places[layer, expert], : hosts[layer].shape[1]].cpu(), hosts[layer][expert]
            )


@pytest.mark.parametrize("side", [KERNELS, REFERENCE], ids=["kernels", "reference"])
def test_the_least_recently_used_goes(side):
    slots = Slots.empty(3, 64, 2, 3, cases.DEVICE)
    host = devices.pinned(192, cases.DEVICE).view(3, 64)
    misses = []
    for layer, expert in (0, 0), (0, 1), (1, 0), (0, 0), (1, 2), (0, 0), (1, 0), (0, 1):
        side.fetch_experts(torch.tensor([[expert]], device=cases.DEVICE), cases.on_device([0]), host, slots, layer)
        misses.append(int(slots.counters[1]))
    assert misses == [1, 1, 1, 0, 1, 0, 0, 1]
    with pytest.raises(ValueError, match="expected one of 2 layers"):
        side.fetch_experts(torch.tensor([[0]]), cases.on_device([0]), host, slots, 2)


def test_the_benchmark_has_every_layout():
    assert set(awq.FORMATS.values()) >= set(ENCODINGS)
    assert {encoding.layout for encoding in ENCODINGS} == set(BITS)
