"""The cache of planned launches."""

import torch

from kvboost_triton.backend import registry
from kvboost_triton.kernels import tiles
from tests.support.kernels import cases
from tests.support.kernels.cases import assert_near

KERNELS = registry.load("triton")
REFERENCE = registry.load("torch")


def test_a_planned_launch_is_kept_for_its_own_shapes_strides_and_alignment_only():
    x = cases.random((4, 72), torch.float16, 0)
    weight = cases.random((64,), torch.float16, 1)
    for part, plans in (x[:, :64], 1), (x.clone()[:, :64], 1), (x[:, 1:65], 2), (x[:, :64].clone(), 3), (x[:2, :64], 4):
        assert_near(
            KERNELS.rms_norm(part, weight, 1e-5), REFERENCE.rms_norm(part.cpu().double(), weight.cpu(), 1e-5), x.dtype
        )
        assert len(tiles.PLANS) == plans
