"""Finding cached text at any offset."""

from array import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.eviction import pool_only_store
from kvboost_triton.cache import span_index
from kvboost_triton.cache.chunk import root_hash
from kvboost_triton.cache.store import PublishCursor
from tests.support.examples import examples
from tests.support.tiny import tokens

ROOT = root_hash("test")


def store_of(texts, chunk_size=128):
    pages = sum(map(len, texts)) // 4 + len(texts)
    store = pool_only_store(pages, chunk_size=chunk_size, block_size=4)
    for text in texts:
        held = array("i", store.allocate(-(-len(text) // 4)))
        store.publish(PublishCursor(ROOT), array("i", text), held, len(text))
        store.pages.release(held)
    return store


def found(store, prompt, start=0):
    """How many tokens are found, having checked that each span's pieces spell its text."""
    spans = store.index.spans.find(ROOT, array("i", prompt), start)
    for span in spans:
        assert span.start >= start
        assert span.stop - span.start >= span_index.MIN_SPAN
        pieces = list(span.pieces())
        assert [token for chunk, _, low, high in pieces for token in chunk.tokens[low:high]] == prompt[
            span.start : span.stop
        ]
        assert [origin + at for _, origin, low, high in pieces for at in range(low, high)] == list(range(*span[:2]))
        start = span.stop
    return sum(span.stop - span.start for span in spans)


A = tokens(300, 1)
B = tokens(161, 2)
C = tokens(130, 3)
FILE = tokens(1500, 4)
NEW = [300]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        *((NEW * shift + A, 300) for shift in (1, 7, 129)),
        (NEW + C + A + NEW + B, 591),
        (NEW + B + B, 322),
        (NEW + A[:77], 77),
        (A[101:], 199),
        (NEW + A[:150] + NEW * 3 + A[152:], 298),
        (NEW * 9 + FILE, 1500),
        (NEW + A[5:52] + NEW, 0),
        (tokens(500, 9), 0),
    ],
)
def test_a_document_is_found_wherever_it_stands(prompt, expected):
    assert found(store_of([A, B, C, FILE]), prompt) == expected


@examples(60)
@given(st.integers(0, 250), st.integers(48, 300), st.integers(0, 40), st.sampled_from([4, 20, 32, 128]))
def test_every_excerpt_of_the_least_length_is_found_whole(first, length, shift, chunk_size):
    excerpt = A[first : first + length]
    assert found(store_of([A[:100] + B, A], chunk_size), NEW * shift + excerpt + NEW) == len(excerpt)


repetitive = st.lists(st.tuples(st.integers(1, 2), st.integers(1, 70)), min_size=1, max_size=6).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


@given(st.lists(repetitive, max_size=4), repetitive, st.integers(0, 9), st.sampled_from([8, 32]))
def test_repetitive_text_is_never_mismatched_and_leaves_nothing_behind(texts, prompt, start, chunk_size):
    store = store_of(texts, chunk_size)
    assert found(store, prompt, start) <= max(0, len(prompt) - start)
    store.clear()
    assert store.index.spans._tables == {}


@pytest.mark.parametrize(("header", "body"), [(40, 30), (64, 40)])
def test_documents_with_a_common_header(header, body):
    documents = [tokens(header, 1) + tokens(body, 10 + number) for number in range(10)]
    store = store_of(documents)
    assert [found(store, NEW + document + NEW) for document in documents] == [header + body] * 10


def test_a_hit_is_confirmed_on_the_tokens(monkeypatch):
    monkeypatch.setattr(span_index, "window_hashes", lambda tokens: np.zeros(max(0, len(tokens) - 31), np.uint64))
    assert found(store_of([A]), B) == 0


@pytest.fixture
def compared(monkeypatch):
    """Grows by the number of tokens in each comparison."""
    lengths = []
    common_length = span_index.common_length

    def counted(first, second):
        lengths.append(len(first))
        return common_length(first, second)

    monkeypatch.setattr(span_index, "common_length", counted)
    monkeypatch.setattr("kvboost_triton.cache.chunk.common_length", counted)
    return lengths


@pytest.mark.parametrize("cached", [40, 100, 100_000])
def test_work_is_linear_on_copies_of_one_token(cached, compared):
    store = store_of([[7] * cached])
    prompt = NEW + [7] * 100_000
    compared.clear()
    assert (found(store, prompt) > 99_900) == (cached >= span_index.MIN_SPAN)
    assert 0 < sum(compared) <= 8 * len(prompt)


def test_work_does_not_grow_with_the_cache(compared):
    work = []
    for size in 30, 300:
        store = store_of([tokens(20, 100 + number) + B for number in range(size)])  # all hold the same document
        compared.clear()
        assert found(store, NEW + B + NEW) == len(B)
        work.append(sum(compared))
    assert work[1] <= work[0]
