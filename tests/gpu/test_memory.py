"""Real models' sizes on a GPU with little memory, in dry runs: only the allocations are real."""

import pytest
import torch

from kvboost_triton import selfcheck
from kvboost_triton.loading import fusion
from tests.simulator.settings import SETTINGS

pytestmark = pytest.mark.simulator


@pytest.fixture
def gpu_of(monkeypatch):
    """Gives the simulated GPU so many GiB, beside what earlier tests still hold, and makes it skip the arithmetic."""
    monkeypatch.setattr(SETTINGS, "dry", True)
    monkeypatch.setattr(selfcheck, "_fault", lambda device, shape: None)
    monkeypatch.setattr(fusion, "_agree", lambda ours, theirs: True)

    def resize(gib):
        torch.cuda.empty_cache()
        monkeypatch.setattr(SETTINGS, "memory", int(gib * 2**30) + torch.cuda.memory_reserved())

    return resize
