"""Pinned host memory: which bytes the driver is given, and for how long they stay mapped."""

import contextlib
import ctypes
import mmap
import types
import weakref

import pytest
import torch

from kvboost_triton import device as devices
from tests import tiny

CARD = torch.device("cuda:0")


class Driver:
    """Keeps the registered ranges, and reads each one's real memory when it is let go."""

    def __init__(self, refuses=False):
        self.refuses, self.ranges, self.log = refuses, {}, []

    def cudaHostRegister(self, address, size, flags):
        if self.refuses:
            return 2
        self.ranges[address] = size
        return 0

    def cudaHostUnregister(self, address):
        self.log.append(ctypes.string_at(address, self.ranges.pop(address)))


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: driver.log.append("copies done"))
    return driver


def test_exactly_the_buffer_is_pinned_and_it_stays_mapped_until_it_is_unpinned(driver, monkeypatch):
    mappings = []

    def noted(*args, **options):
        mappings.append(weakref.ref(memory := mmap.mmap(*args, **options)))
        return memory

    monkeypatch.setattr(devices, "mmap", types.SimpleNamespace(mmap=noted, ACCESS_COPY=mmap.ACCESS_COPY))
    view = devices.pinned(5000, CARD)[1:].fill_(7)
    start = view.data_ptr() - 1
    assert (driver.ranges, start % mmap.PAGESIZE, driver.log) == ({start: 5000}, 0, [])
    del view
    assert (driver.ranges, driver.log) == ({}, ["copies done", bytes([0] + [7] * 4999)])
    assert [mapping() for mapping in mappings] == [None]


def test_where_pinning_is_refused_it_warns_and_gives_ordinary_memory(driver, monkeypatch):
    driver.refuses = True
    monkeypatch.setattr(torch, "ones", lambda *args, **options: driver.log.append("the refusal is cleared"))
    with pytest.warns(UserWarning, match="refused to pin"):
        assert devices.pinned(5000, CARD).fill_(1).sum() == 5000
    assert (driver.ranges, driver.log) == ({}, ["the refusal is cleared"])


@tiny.needs_card
def test_on_a_card():
    host, streams = devices.pinned(5000, tiny.DEVICE), devices.Streams(tiny.DEVICE)
    assert host.is_pinned()
    source = torch.full((5000,), 7, dtype=torch.uint8, device=tiny.DEVICE)
    streams.copies_wait(streams.computed())
    streams.copy(host, source)
    streams.host_waits(streams.copied())
    assert host.tolist() == [7] * 5000
