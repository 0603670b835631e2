"""The cache of offloaded experts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton import device as devices
from kvboost_triton.backend import registry
from kvboost_triton.moe import Slots
from tests.support.examples import examples
from tests.support.kernels import cases

KERNELS = registry.load("triton")
REFERENCE = registry.load("reference")
steps = st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 20]), cases.seeds)


@examples(15)
@given(st.sampled_from([(5, 5), (8, 13)]), st.lists(steps, max_size=8), st.sampled_from([0, 2**31 - 3]))
def test_the_cache_matches_its_reference_and_holds_what_was_chosen(sizes, steps, clock):
    (count, room) = sizes
    hosts = []
    for size in 64, 20032, 128:
        hosts.append(devices.pinned(count * size, cases.DEVICE).view(count, size).random_())
    ours, theirs = caches = [Slots.empty(room, 20032, 3, count, cases.DEVICE) for _ in range(2)]
    for slots in caches:
        slots.records.zero_()
        slots.counters[0].fill_(clock)
        slots.used.add_(clock)
    for layer, rows, seed in steps:
        rng = np.random.default_rng(seed)
        chosen = cases.to_device(rng.integers(-1, count + 1, (rows, 2)))
        live = cases.on_device(rng.integers(-1, 9, rows))
        KERNELS.fetch_experts(chosen, live, hosts[layer], ours, layer)
        REFERENCE.fetch_experts(chosen, live, hosts[layer], theirs, layer)
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        for expert in set(chosen[live >= 0].flatten().tolist()) & set(range(count)):
            assert torch.equal(
                ours.records[ours.places[layer, expert], : hosts[layer].shape[1]].cpu(), hosts[layer][expert]
            )


@pytest.mark.parametrize("side", [KERNELS, REFERENCE], ids=["kernels", "reference"])
def test_the_least_recently_used_goes(side):
    slots = Slots.empty(3, 64, 2, 3, cases.DEVICE)
    host = devices.pinned(192, cases.DEVICE).view(3, 64)
    misses = []
    for layer, expert in (0, 0), (0, 1), (1, 0), (0, 0), (1, 2), (0, 0), (1, 0), (0, 1):
        side.fetch_experts(torch.tensor([[expert]], device=cases.DEVICE), cases.on_device([0]), host, slots, layer)
        misses.append(int(slots.counters[1]))
    assert misses == [1, 1, 1, 0, 1, 0, 0, 1]
    with pytest.raises(ValueError, match="expected one of 2 layers"):
        side.fetch_experts(torch.tensor([[0]], device=cases.DEVICE), cases.on_device([0]), host, slots, 2)
