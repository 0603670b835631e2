"""The host tier's allocator."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.cache import arena


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 9)), max_size=40))
def test_every_byte_can_be_used_and_none_is_shared(requests):
    memory = arena.Arena(100, torch.device("cpu"))
    live = {}
    for mark, (size, choice) in enumerate(requests):
        while memory.used + size > 100:
            memory.free(live.pop(list(live)[choice % len(live)])[0])
        live[mark] = memory.allocate(size), size
        for view in memory.views(live[mark][0]):
            view.fill_(mark)
        assert all(torch.cat(memory.views(runs)).tolist() == [byte] * size for byte, (runs, size) in live.items())
    for runs, _ in live.values():
        memory.free(runs)
    assert len(memory.allocate(100)) == 1
