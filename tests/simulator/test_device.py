"""Each mistake that the simulated GPU is there to catch, made on purpose."""

import pytest
import torch

from kvboost_triton import device as devices

pytestmark = pytest.mark.simulator

MISTAKES = {
    "same device": lambda x: x + torch.ones(4),
    "Expected all tensors": lambda x: x.index_select(0, torch.zeros(1, dtype=torch.int64)),
    "to numpy": lambda x: x.numpy(),
    "generator": lambda x: x.normal_(generator=torch.Generator()),
    "out of memory": lambda x: x.new_empty(1 << 40),
    "not implemented": lambda x: x.long()[None] @ x.long()[:, None],
}
IN_A_CAPTURE = [
    lambda x: x.sum().item(),
    lambda x: x[x > 0],
    lambda x: x[[0, 1]],
    lambda x: torch.tensor([1.0], device="cuda"),
    lambda x: torch.cuda.synchronize(),
]


@pytest.mark.parametrize("message", MISTAKES)
def test_what_raises(message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        MISTAKES[message](torch.ones(4, device="cuda"))


@pytest.mark.parametrize("mistake", IN_A_CAPTURE)
def test_what_breaks_a_capture(mistake):
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="capturing"):
        devices.Recorder(x.device).capture(lambda: mistake(x))


def test_a_failed_capture_leaves_the_generator_and_the_allocator_as_torch_2_11_does():
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool)
        with pytest.raises(RuntimeError, match="capturing"):
            torch.cuda.synchronize()
        with pytest.raises(RuntimeError, match="previous error"):
            graph.capture_end()
    with pytest.raises(RuntimeError, match="outside graph capture"):
        torch.randn(1, device="cuda")
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == held

    torch._C._cuda_endAllocateToPool(0, pool)
    torch._C._cuda_releasePool(0, pool)
    devices.Recorder(torch.device("cuda", 0)).capture(lambda: None)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held
    assert torch.randn(8, device="cuda").std() > 0


def test_a_capture_runs_nothing_and_a_replay_has_its_addresses(hazards):
    x = torch.zeros(1, device="cuda")
    step = torch.ones(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += step
    assert x.item() == 0
    graph.replay()
    assert x.item() == 1
    del step
    graph.replay()
    assert "have been freed" in hazards.popitem()[0]


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait(waits, hazards):
    x = torch.zeros(1, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.fill_(1)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert x.item() == waits
    assert bool(hazards) != waits
    hazards.clear()


def test_a_side_stream_that_could_overtake_a_reader(hazards):
    x = torch.zeros(1, device="cuda")
    torch.cuda.synchronize()
    before = x.clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.fill_(1)
    assert before.item() == 0  # the result is right here, and need not be on a real GPU
    assert "no wait between them" in hazards.popitem()[0]


def test_a_pinned_buffer_that_is_reused_too_early():
    host = torch.ones(1).pin_memory()
    x = host.to("cuda", non_blocking=True)
    host.fill_(2)
    assert x.item() == 2


def test_a_kernel_takes_no_pageable_memory():
    kernels = pytest.importorskip("kvboost_triton.kernels.norm")
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        kernels.rms_norm(torch.ones(1, 16), torch.ones(16), 0.1)
