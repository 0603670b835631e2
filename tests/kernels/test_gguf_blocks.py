"""GGUF's block types, from a file's bytes through the kernels, against the gguf library."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvboost_triton.backend import registry
from kvboost_triton.checkpoints.gguf_blocks import PACKED, stored_matrix
from kvboost_triton.checkpoints.stored_tensor import common_encoding
from kvboost_triton.moe import Activation, Experts
from tests.support.gguf_blocks import FACTORS, random_blocks
from tests.support.kernels import cases

gguf = pytest.importorskip("gguf")

KERNELS = registry.load("triton")
REFERENCE = registry.load("reference")
KINDS = [kind for kind in PACKED if kind in gguf.GGMLQuantizationType.__members__]
ROWS = 16
INPUTS = 512


def matrix(kind, blocks=None):
    """Return a matrix as the loader has it, its codes, and the gguf library's weights."""
    blocks = random_blocks(kind, ROWS, INPUTS) if blocks is None else blocks
    data = blocks.reshape(ROWS, -1)
    tensor = SimpleNamespace(name="x", tensor_type=gguf.GGMLQuantizationType[kind], shape=(INPUTS, ROWS))
    stored = stored_matrix(tensor, data)
    expected = torch.from_numpy(gguf.quants.dequantize(data, tensor.tensor_type))
    return stored, stored.read(slice(0, ROWS), cases.DEVICE), expected


def as_loaded(packed, encoding, dtype):
    weights = encoding.empty((ROWS, INPUTS), dtype, cases.DEVICE)
    for into, given in zip(weights.tensors, packed.tensors, strict=True):
        if into is not None:
            into.copy_(given)
    return weights


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_type_means_what_the_gguf_library_says(kind):
    """The sign of a zero counts too, since a model's identity is the hash of these bits."""
    blocks = random_blocks(kind, ROWS, INPUTS)
    for at in FACTORS.get(kind, ()):
        blocks[:3, 0, at : at + 2] = np.array([[0.0], [-0.0], [-6e-8]], "f2").view("u1")
    blocks[3] = 0
    stored, codes, expected = matrix(kind, blocks)
    assert stored.encoding.bits <= 8
    assert torch.equal(bits(codes.unpacked(stored)), bits(expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["IQ4_XS", "IQ4_NL", "Q3_K", "Q2_K", "IQ3_S", "IQ2_XS", "TQ2_0", "MXFP4"])
def test_the_kernels_round_a_weight_only_once(kind, dtype):
    stored, codes, expected = matrix(kind)
    weights = as_loaded(codes.packed(stored), stored.encoding, dtype)
    for side in KERNELS, REFERENCE:
        assert torch.equal(bits(side.unpack_weights(weights)), bits(expected.to(dtype)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["IQ4_XS", "IQ4_NL"])
def test_the_product_and_the_experts_decode_iq4_bit_for_bit(kind, dtype):
    stored, codes, expected = matrix(kind)
    weights = as_loaded(codes.packed(stored), stored.encoding, dtype)
    picks = torch.eye(INPUTS, dtype=dtype)[::13].contiguous()  # each row of a product is then a column of the weights
    columns = expected.to(dtype).T[::13]
    for count in 1, 16, 40:
        assert torch.equal(KERNELS.quantised_matmul(picks[:count].to(cases.DEVICE), weights).cpu(), columns[:count])

    # The first matrix passes its inputs on, and the activation's square leaves 0 and 1 as they are.
    up = torch.eye(INPUTS, dtype=dtype).to(cases.DEVICE)[None]
    down = weights.take(torch.arange(INPUTS, device=cases.DEVICE) % ROWS).apply(lambda part: part[None])
    experts = Experts(up, down, activation=Activation("relu2", gate=None))
    chosen = torch.zeros((3, 1), dtype=torch.int64, device=cases.DEVICE)
    mixed = KERNELS.mix_experts(picks[:3].to(cases.DEVICE), chosen, None, experts)
    assert torch.equal(mixed[:, :ROWS].cpu(), columns[:3])


@pytest.mark.parametrize(
    ("kinds", "layout"),
    [
        (("Q4_K", "Q5_K"), "int5"),
        (("Q4_K", "Q6_K"), "int6"),
        (("Q3_K", "IQ3_S"), "int5"),
        (("IQ4_XS", "Q4_K"), "int8"),
        (("IQ4_XS", "MXFP4", "TQ2_0", "Q8_0"), "int8"),
    ],
)
def test_several_types_share_one_encoding_without_loss(kinds, layout):
    matrices = [matrix(kind) for kind in kinds]
    encoding = common_encoding([stored.encoding for stored, _, _ in matrices])
    assert encoding.layout == layout
    for stored, codes, expected in matrices:
        weights = as_loaded(codes.widened(stored, encoding), encoding, torch.float32)
        assert torch.equal(KERNELS.unpack_weights(weights).cpu(), expected)


def test_a_type_that_nothing_reads_is_refused_by_name():
    tensor = SimpleNamespace(name="output.weight", tensor_type=gguf.GGMLQuantizationType.Q8_K, shape=(256, 1))
    with pytest.raises(ValueError, match=r"output\.weight is of the type Q8_K"):
        stored_matrix(tensor, np.zeros((1, 292), np.uint8))
