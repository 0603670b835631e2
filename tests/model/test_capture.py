"""A capture that fails leaves the allocator and the random generator as it found them."""

import contextlib

import pytest
import torch

from kvboost_triton import device as devices
from tests.simulator.settings import SETTINGS
from tests.support import tiny


@pytest.mark.skipif(torch.version.cuda is None, reason="this build of torch has no CUDA")
def test_this_torch_has_the_functions_that_mend_it():
    assert callable(torch._C._cuda_endAllocateToPool)
    assert callable(torch._C._cuda_releasePool)


@pytest.mark.gpu
@pytest.mark.parametrize("swallowed", [False, True])
@pytest.mark.parametrize("keeps_pool", [True, pytest.param(False, marks=pytest.mark.simulator)])
def test_after_a_read_back_in_a_capture(keeps_pool, swallowed, monkeypatch):
    monkeypatch.setattr(SETTINGS, "failed_capture_keeps_pool", keeps_pool)
    ones = torch.ones(8, device=tiny.DEVICE)

    def read_back():
        with contextlib.suppress(RuntimeError) if swallowed else contextlib.nullcontext():
            ones.sum().item()

    with pytest.raises(RuntimeError, match="previous error" if swallowed else "capturing"):
        devices.Recorder(tiny.DEVICE).capture(read_back)
    assert torch.randn(8, device=tiny.DEVICE).std() > 0
    torch.empty(256 << 20, dtype=torch.uint8, device=tiny.DEVICE)
    held = torch.cuda.memory_reserved()
    devices.release_cached(tiny.DEVICE)
    assert torch.cuda.memory_reserved() <= held - (256 << 20)
    devices.Recorder(tiny.DEVICE).capture(lambda: ones.add_(1))()
    assert ones.tolist() == [3] * 8
