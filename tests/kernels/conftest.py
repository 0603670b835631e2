import importlib.util

import pytest
import torch

from kvboost_triton import device as devices
from tests.support import tiny

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*"]


@pytest.fixture(autouse=True)
def not_on_an_old_gpu():
    if tiny.OLD_GPU:
        pytest.skip("the kernels need sm_80 or newer")


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """What a launcher allocates starts as NaN, so that an element which no program writes is noticed."""
    empty = torch.Tensor.new_empty

    def new_empty(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


@pytest.fixture(autouse=True)
def memory_for_other_processes():
    yield
    devices.release_cached(tiny.DEVICE)
