import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton import w4
from kvboost_triton.backend import registry
from kvboost_triton.kernels import awq as kernels
from kvboost_triton.kernels import matmul, tiles
from kvboost_triton.reference import awq as reference
from kvboost_triton.reference import matmul as plain_matmul
from tests.kernels import cases
from tests.support.examples import examples

shapes = st.sampled_from([(32, 32), (96, 32), (576, 64), (256, 128), (1024, 128), (1536, 32), (192, 192), (1024, 1024)])


def weights_of(inputs, group, outputs, dtype, seed=0):
    """Our layout, and the same weights worked out one by one."""
    rng = np.random.default_rng(seed)
    codes, zeros = (
        rng.integers(16, size=size, dtype=np.uint8) for size in ((outputs, inputs), (inputs // group, outputs))
    )
    scales = torch.from_numpy(rng.uniform(0.2, 1, zeros.shape) / (8 * inputs**0.5)).to(dtype)
    plain = torch.from_numpy(codes - zeros.T.repeat(group, 1).astype(float)) * scales.double().T.repeat_interleave(
        group, 1
    )
    packed = w4.pack(torch.from_numpy(codes)), scales, torch.from_numpy(zeros)
    return w4.Weights(*(tensor.to(cases.DEVICE) for tensor in packed)), plain.to(dtype)


@pytest.fixture(params=[86, 90])
def card(request, monkeypatch):
    monkeypatch.setattr(matmul, "current_gpu", lambda: tiles.GPU(request.param, 8))


def test_the_order_of_the_nibbles():
    word = w4.pack(torch.arange(8, dtype=torch.uint8))
    assert word.tolist() == [0x75316420]
    assert (
        w4.unpack(word, w4.INTERLEAVED).tolist()
        == w4.unpack(word * 0 + 0x76543210, w4.IN_ORDER).tolist()
        == [*range(8)]
    )


@examples(20)
@given(shapes, st.integers(1, 70), cases.dtypes, cases.seeds)
def test_dequantising_is_exact(shape, outputs, dtype, seed):
    weights, plain = weights_of(*shape, outputs, dtype, seed)
    assert kernels.awq_dequantise(weights).cpu().equal(plain)
    assert reference.awq_dequantise(weights).cpu().equal(plain)


@examples(30)
@given(shapes, st.sampled_from([8, 64, 72]), st.sampled_from([1, 2, 16, 17, 70, 257]), cases.dtypes, st.booleans())
def test_every_form_matches_float64(card, shape, outputs, rows, dtype, biased):
    weights, plain = weights_of(*shape, outputs, dtype)
    x = cases.random((shape[0], rows), dtype, 1).T
    bias = cases.random((outputs,), dtype, 2) if biased else None
    expected = x.cpu().double() @ plain.double().T + (bias.cpu().double() if biased else 0)
    for multiply in kernels.awq_matmul, reference.awq_matmul:
        got = multiply(x, weights, bias)
        assert got.dtype == dtype
        torch.testing.assert_close(got.cpu().double(), expected, atol=2e-5, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("rows", [1, 16, 40])
def test_a_split_product_is_deterministic_and_large_bf16_stays_finite(rows, card):
    weights, plain = weights_of(2048, 128, 64, torch.bfloat16)
    x = cases.random((rows, 2048), torch.bfloat16, 1).sign() * 1e5
    got = kernels.awq_matmul(x, weights)
    torch.testing.assert_close(got.cpu().double(), x.cpu().double() @ plain.double().T, atol=1, rtol=2**-7)
    assert got.equal(kernels.awq_matmul(x, weights))


def test_the_unpacked_weights_never_pass_the_scratch(monkeypatch):
    weights, plain = weights_of(64, 32, 400, torch.float32)
    x = cases.random((3, 64), torch.float32, 1)
    bias = cases.random((400,), torch.float32, 2)
    sizes = []
    for module, wrapper in (matmul, kernels), (plain_matmul, reference):

        def noting(part, dequantise=module.unpack_weights):
            sizes.append(len(part.codes))
            return dequantise(part)

        monkeypatch.setattr(module, "SCRATCH_WEIGHTS", 128 * 64)
        monkeypatch.setattr(module, "unpack_weights", noting)
        torch.testing.assert_close(wrapper.awq_matmul(x, weights, bias).cpu(), x.cpu() @ plain.T + bias.cpu())
    assert sizes == [128, 128, 128, 16] * 2


@pytest.mark.skipif(not registry.interpreting(), reason="counts the interpreter's loads")
@pytest.mark.parametrize("rows", [1, 5, 16])
def test_each_weight_byte_is_read_once(rows, card):
    from tests.kernels.interpreter import counting_reads

    weights, _ = weights_of(2048, 128, 128, torch.float16)
    for tensor in weights:
        with counting_reads(tensor) as counts:
            kernels.awq_matmul(cases.random((rows, 2048), torch.float16, 1), weights)
        assert (counts == 1).all()


@pytest.mark.parametrize("multiply", [kernels.awq_matmul, reference.awq_matmul])
def test_what_does_not_fit_is_refused(multiply):
    weights, _ = weights_of(64, 32, 8, torch.float16)
    x = cases.random((2, 64), torch.float16, 0)
    for arguments in (x[:, :32], weights), (x.float(), weights), (x, weights, x[0]), (x, weights._replace(zeros=x)):
        with pytest.raises(ValueError, match=r"expected|not 4-bit"):
            multiply(*arguments)
    assert multiply(x[:0], weights).shape == (0, 8)
