import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.checksum_words import MIXERS
from kvboost_triton.kernels import checksum as kernels
from kvboost_triton.reference import checksum as reference
from kvboost_triton.reference import threaded_checksum
from tests.support.examples import examples
from tests.support.kernels import cases

DTYPES = st.sampled_from([torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.int64])
SIZES = st.integers(0, 40) | st.sampled_from([1024, 4096, 4097, 32_768, 40_001])


def random_bytes(count, dtype, skipped, seed):
    values = np.random.default_rng(seed).integers(256, size=8 * (count + skipped + 1), dtype=np.uint8)
    return torch.from_numpy(values).to(cases.on_device([0]).device).view(dtype)[skipped : skipped + count]


@examples(30)
@given(st.lists(st.tuples(SIZES, DTYPES, st.integers(0, 3), cases.seeds), min_size=1, max_size=3))
def test_all_forms_match_the_reference(drawn):
    tensors = [random_bytes(*one) for one in drawn]
    on_host = [tensor.cpu() for tensor in tensors]
    expected = reference.checksum(on_host).tolist()
    assert kernels.checksum(tensors).tolist() == threaded_checksum.checksum(on_host).tolist() == expected


def test_the_reference_against_python_integers(monkeypatch):
    def wrapped(value):
        return (value + (1 << 63)) % (1 << 64) - (1 << 63)

    def multiplier(place):
        mixed = place + 1
        for mixer in MIXERS:
            mixed = wrapped(mixed * mixer)
            mixed ^= mixed >> 32
        return mixed | 1

    monkeypatch.setattr(reference, "ROWS_AT_ONCE", 2)
    monkeypatch.setattr(threaded_checksum, "PART_WORDS", 2048)
    words = random_bytes(5000, torch.int32, 0, 0).cpu()
    total = sum(word * multiplier(at % 1024) * multiplier(1024 + at // 1024) for at, word in enumerate(words.tolist()))
    assert reference.checksum([words]).item() == threaded_checksum.checksum([words]).item() == wrapped(total)


def test_changes_that_a_plain_sum_would_miss():
    weight = cases.random((4, 1024), torch.float32, 0)
    changed = [weight.clone() for _ in range(5)]
    changed[0][0, 1:4:2] *= -1
    changed[1][:, 1] *= -1
    changed[2].view(torch.int32)[0, :2] += cases.on_device([1, -1])
    changed[3] = weight.flip(0)
    changed[4] = weight.flip(1)
    sums = kernels.checksum([weight, *changed]).tolist()
    assert all(first != second for first, second in itertools.combinations(sums, 2))


@pytest.mark.parametrize("checksum", [kernels.checksum, threaded_checksum.checksum])
def test_any_layout(checksum):
    weight = cases.random((6, 10), torch.float16, 0)
    views = [weight.T, weight[:, ::2], weight[2, 3], weight[:1].expand(3, 10), weight > 0]
    dense = [weight, *(view.contiguous() for view in views[1:])]
    dense[3] = dense[3].T.contiguous()  # its stride of 0 comes last
    assert checksum(views).tolist() == reference.checksum([tensor.cpu() for tensor in dense]).tolist()
