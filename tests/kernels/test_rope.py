"""RoPE with the KV write."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvboost_triton.backend import registry
from kvboost_triton.reference.rope import rotated
from kvboost_triton.rotation import HeadNorms
from tests.support.examples import examples
from tests.support.kernels import cases
from tests.support.kernels.cases import assert_near

KERNELS = registry.load("triton")
REFERENCE = registry.load("torch")


@examples(30)
@given(
    padding=st.lists(st.booleans(), min_size=1, max_size=7),
    heads=cases.head_counts | st.just((40, 10)),
    head_size=cases.head_sizes,
    share=st.sampled_from([1, 0.75, 0.25]),
    layouts=st.tuples(*[st.sampled_from([*cases.LAYOUTS, "every other"])] * 3),
    dtype=cases.dtypes,
)
def test_rope_write(padding, heads, head_size, share, layouts, dtype):
    rows = len(padding)
    half = int(head_size * share) // 2
    q = cases.random((rows, heads[0], head_size), dtype, 0)
    (k, v) = cases.random((2, rows, heads[1], head_size), dtype, 1)
    angles = cases.random((rows, half), dtype, 2).repeat(1, 2) * 9
    slots = np.where(padding, -1, np.random.default_rng(0).permutation(32)[:rows])
    exact = [tensor.cpu().double() for tensor in (q, k, angles.cos(), angles.sin())]
    exact[0][..., : 2 * half], exact[1][..., : 2 * half] = apply_rotary_pos_emb(
        *(tensor[..., : 2 * half] for tensor in exact)
    )
    for side in KERNELS, REFERENCE:
        pool = q.new_full((2, 2, 16, heads[1], head_size), torch.nan)
        cos_sin = angles.cos()[:, :half], angles.sin()[:, :half]
        out = side.rope_write(*map(cases.laid_out, (q, k, v), layouts), *cos_sin, *pool, cases.on_device(slots))
        live = np.flatnonzero(slots >= 0)
        written = pool.flatten(1, 2)
        assert_near(out, exact[0], dtype)
        assert_near(written[0, slots[live]], exact[1][live], dtype)
        assert torch.equal(written[1, slots[live]], v[live])
        assert (~pool.isnan()).sum() == 2 * len(live) * heads[1] * head_size


@pytest.mark.parametrize(("size", "dtype"), [(80, torch.float32), (128, torch.bfloat16)])
def test_rope_write_with_head_norms(size, dtype):
    (q, k, v) = cases.random((3, 2, 3, size), dtype, 0)
    weights = cases.random((2, size), dtype, 1) / 4
    angles = cases.random((2, size // 2), dtype, 2) * 9
    slots = cases.on_device([5, 6])
    pool = q.new_zeros((2, 1, 16, 3, size))
    turn = (angles.cos(), angles.sin())
    out = KERNELS.rope_write(q, k, v, *turn, *pool, slots, HeadNorms(*weights, 1e-5, 1.0))
    for got, x, weight in zip((out, pool[0, 0, 5:7]), (q, k), weights.cpu().double(), strict=True):
        normed = torch.rms_norm(x.cpu().double(), (size,), weight + 1, 1e-5)
        assert_near(got, rotated(normed, *(table.cpu().double() for table in turn)), dtype)


def test_a_slot_past_2_to_the_31():
    pool = cases.huge_pool(((1 << 20) + 2, 16, 1, 128), torch.float16)
    q, k, v = cases.random((3, 1, 1, 128), torch.float16, 0)
    cos = q.new_ones(1, 64)
    sin = q.new_zeros(1, 64)
    KERNELS.rope_write(q, k, v, cos, sin, pool[:-1], pool[1:], cases.on_device([(1 << 24) + 5]))
    assert torch.equal(pool[-2:, 5], torch.cat([k, v]))


def test_shapes_that_do_not_fit_are_refused():
    x = cases.random((3, 2, 64), torch.float16, 0)
    pool = cases.random((2, 4, 16, 2, 64), torch.float16, 0)
    with pytest.raises(ValueError, match="angles of"):
        KERNELS.rope_write(x, x, x, x[:, 0], x[:, 0], *pool, cases.on_device([0, 1, 2]))
