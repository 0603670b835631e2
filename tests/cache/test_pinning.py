"""Pinned host memory: which bytes the driver is given, and for how long they stay mapped."""

import mmap

import pytest
import torch

from kvboost_triton import device as devices
from tests.simulator.settings import SETTINGS
from tests.support import tiny

pytestmark = pytest.mark.gpu


@pytest.mark.simulator
def test_exactly_the_buffer_is_pinned_until_its_last_copy_is_done():
    from tests.simulator.device import memory

    view = devices.pinned(5000, tiny.DEVICE)[1:].fill_(7)
    start = view.data_ptr() - 1
    assert (memory.find(start).start, memory.find(start).size, start % mmap.PAGESIZE) == (start, 5000, 0)
    copied = view.to(tiny.DEVICE, non_blocking=True)
    del view
    assert not memory.is_pinned(start)
    assert copied.tolist() == [7] * 4999


@pytest.mark.simulator
def test_where_pinning_is_refused_the_engine_warns_and_still_answers(make_engine, llama, monkeypatch):
    monkeypatch.setattr(SETTINGS, "pinning", False)
    engine = make_engine(num_blocks=8)
    texts = [tiny.tokens(100, 1), tiny.tokens(100, 2)]
    with pytest.warns(UserWarning, match="refused to pin"):
        for text in 2 * texts:
            tiny.assert_as_hf(engine.generate(text, 2), llama, text, 2)
    assert engine.cache_stats()["host_hits"] > 0


def test_a_copy_to_pinned_memory():
    host = devices.pinned(5000, tiny.DEVICE)
    streams = devices.Streams(tiny.DEVICE)
    assert host.is_pinned()
    source = torch.full((5000,), 7, dtype=torch.uint8, device=tiny.DEVICE)
    streams.copies_wait(streams.computed())
    streams.copy(host, source)
    streams.host_waits(streams.copied())
    assert host.tolist() == [7] * 5000
