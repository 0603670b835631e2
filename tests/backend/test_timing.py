"""How a kernel is timed."""

import types

import pytest
import torch

from kvboost_triton import device as devices
from kvboost_triton.backend import timing

CPU = torch.device("cpu")


def test_a_kernels_time_leaves_out_python_and_the_flush(monkeypatch):
    """On a pretend GPU, where a call costs 100 us of Python, the kernel 3 us, the flush 40 and a replay 10."""
    clock = [0.0]
    captured = []

    def launch(device_us, host_us=100):
        clock[0] += (host_us + device_us) / 1e6
        captured.append(device_us)

    def capture(work):
        captured.clear()
        work()
        return lambda total=sum(captured): launch(total, host_us=10)  # noqa: B008

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(devices, "has_graphs", lambda device: True)
    monkeypatch.setattr(devices, "Recorder", lambda device: types.SimpleNamespace(capture=capture))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(L2_cache_size=8))
    monkeypatch.setattr(torch, "empty", lambda *args, **options: types.SimpleNamespace(zero_=lambda: launch(40)))
    assert timing.kernel_ms(lambda: launch(3), CPU) == pytest.approx(0.003)
