"""A capture that fails leaves the allocator and the random generator as it found them."""

import contextlib
import gc
import types
import weakref

import pytest
import torch

from kvboost_triton import device as devices
from tests import tiny


class Torch:
    """What PyTorch keeps during a capture. In 2.11, ending an invalidated one raises before any of it is undone."""

    def __init__(self, leaves_pool_first):
        self.invalidated = self.generator_capturing = False
        self.allocating_to, self.users, self.graphs = set(), {}, []
        state = self

        class Graph:
            def capture_begin(self, pool, capture_error_mode):
                self.pool, state.generator_capturing = pool or object(), True
                state.allocating_to.add(self.pool)
                state.users[self.pool] = 1
                state.graphs.append(weakref.ref(self))

            def capture_end(self):
                if leaves_pool_first or not state.invalidated:
                    state.leave_pool(0, self.pool)
                    state.release_pool(0, self.pool)  # as the graph's destructor will
                if state.invalidated:
                    state.invalidated = False
                    raise RuntimeError("operation failed due to a previous error during capture")
                state.generator_capturing = False

        self.Graph = Graph

    def leave_pool(self, device, pool):
        if pool not in self.allocating_to:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.allocating_to.remove(pool)

    def release_pool(self, device, pool):
        self.users[pool] -= 1


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("leaves_pool_first", [False, True], ids=["torch 2.11", "later"])
def test_on_a_model_of_pytorchs_state(leaves_pool_first, raises, monkeypatch):
    state = Torch(leaves_pool_first)
    stream = types.SimpleNamespace(wait_stream=lambda other: None, synchronize=lambda: None)
    stand_ins = {"CUDAGraph": state.Graph, "graph_pool_handle": object, "stream": contextlib.nullcontext}
    for name, value in (stand_ins | dict.fromkeys(["Stream", "current_stream"], lambda *_: stream)).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", state.leave_pool, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", state.release_pool, raising=False)

    def work():
        state.invalidated = state.generator_capturing
        if state.invalidated and raises:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError if raises else RuntimeError):
        devices.Recorder(torch.device("cpu")).capture(work)
    assert (state.allocating_to, state.generator_capturing, set(state.users.values())) == (set(), False, {0})
    gc.collect()
    assert state.graphs[0]() is not None  # the host's allocator still points to it


@pytest.mark.skipif(torch.version.cuda is None, reason="this build of torch has no CUDA")
def test_this_torch_has_the_functions_that_mend_it():
    assert callable(torch._C._cuda_endAllocateToPool)
    assert callable(torch._C._cuda_releasePool)


@tiny.needs_card
def test_on_a_card():
    ones = torch.ones(8, device=tiny.DEVICE)
    with pytest.raises(RuntimeError):
        devices.Recorder(tiny.DEVICE).capture(lambda: ones.sum().item())
    assert torch.randn(8, device=tiny.DEVICE).std() > 0
    torch.empty(256 << 20, dtype=torch.uint8, device=tiny.DEVICE)
    held = torch.cuda.memory_reserved()
    devices.release_cached(tiny.DEVICE)
    assert torch.cuda.memory_reserved() <= held - (256 << 20)
    devices.Recorder(tiny.DEVICE).capture(lambda: ones.add_(1))()
    assert ones.tolist() == [3] * 8
