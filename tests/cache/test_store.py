"""The chunk store: what a text matches, and what is evicted."""

from array import array

from hypothesis import given
from hypothesis import strategies as st

from bench.eviction import pool_only_store
from kvboost_triton.cache.chunk import Chunk, common_length, prefix_hash, root_hash
from kvboost_triton.cache.store import PublishCursor
from tests.support.tiny import assert_sound

ROOT = root_hash("test")
texts = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=14).map(lambda tokens: array("i", tokens))


def make_store(pages, spared=0):
    return pool_only_store(pages, chunk_size=4, block_size=2, recency_window_chunks=spared)


def read(store, tokens, slots=None, root=ROOT):
    """Do to the store what a request does. `slots` notes, for each slot, the text up to it."""
    tokens = array("i", tokens)
    found = store.match(root, tokens)
    store.touch(found.chunks)
    pages = found.pages[: found.length // 2]
    store.pages.hold(pages)
    kept = 2 * len(pages)
    pages.extend(store.allocate((len(tokens) + 1) // 2 - len(pages)))
    if slots is not None:
        slots.update({(pages[at // 2], at % 2): tokens[: at + 1] for at in range(kept, len(tokens))})
    store.publish(PublishCursor(root), tokens, pages, len(tokens))
    store.pages.release(pages)
    return found.length


@given(st.lists(texts, max_size=12), st.sampled_from([7, 12, 200]))
def test_a_match_is_the_longest_there_is_and_its_pages_hold_that_text(history, size):
    store = make_store(size)
    slots = {}
    for index, tokens in enumerate(history):
        found = store.match(ROOT, tokens)
        longest = max((common_length(tokens, earlier) for earlier in history[:index]), default=0)
        assert found.length <= longest if store.evictions else found.length == longest
        assert all(slots[found.pages[at // 2], at % 2] == tokens[: at + 1] for at in range(found.length))
        read(store, tokens, slots)
        assert store.match(ROOT, tokens).length == len(tokens)
        assert_sound(store, [])
    store.clear()
    assert (store.pages.free, store.index.chunks, store.index.roots) == (size, {}, {})


def test_a_chunks_name_covers_the_text_before_it_and_its_root():
    store = make_store(20)
    read(store, [1, 2, 3, 4] * 2)
    read(store, [1, 2, 3, 4], root=root_hash("other"))
    first, second, foreign = store.index.chunks.values()
    assert len({first.prefix_hash, second.prefix_hash, foreign.prefix_hash}) == 3
    assert first.tokens == second.tokens == foreign.tokens


def test_a_short_chunk_gives_way_to_its_continuation():
    store = make_store(20)
    for length in 1, 3, 2, 6:
        read(store, range(length))
    assert [chunk.tokens.tolist() for chunk in store.index.chunks.values()] == [[0, 1, 2, 3], [4, 5]]


def test_eviction_takes_the_oldest_text_from_its_end():
    store = make_store(8)
    for token, length in (1, 8), (2, 8), (3, 4):
        read(store, [token] * length)
    assert [store.match(ROOT, array("i", [token] * 8)).length for token in (1, 2, 3)] == [4, 8, 4]


def test_text_in_steady_use_survives_a_flood_and_then_ages():
    store = make_store(12)
    for _ in range(3):
        read(store, [0] * 4)
    for document in range(1, 100):
        read(store, [document] * 4)
        if document % 8 == 0:  # by which time a plain LRU has turned over
            assert read(store, [0] * 4) == 4
    for document in range(100, 200):
        read(store, [document] * 4)
    assert read(store, [0] * 4) == 0


def test_the_latest_chunks_are_spared():
    for spared, kept in (0, 0), (1, 4):
        store = make_store(4, spared)
        for token in 1, 1, 1, 2, 3:
            read(store, [token] * 4)
        assert store.match(ROOT, array("i", [2] * 4)).length == kept


def test_of_chunks_of_about_one_age_the_one_with_the_smaller_keys_goes_first():
    store = make_store(6)
    for token, norm in (1, 5.0), (2, 5.0), (3, 1.0), (4, 5.0):
        pages = store.allocate(2)
        store.publish(PublishCursor(ROOT, norms=array("f", [norm] * 4)), array("i", [token] * 4), pages, 4)
        store.pages.release(pages)
    assert [store.match(ROOT, array("i", [token] * 4)).length for token in (1, 2, 3, 4)] == [4, 4, 0, 4]


def test_stored_chunks_wait_for_their_parent_whichever_tier_has_it():
    index = make_store(4).index
    tokens = array("i", range(12))
    parent = ROOT
    for start, tier in (0, "remote"), (4, "disk"), (8, "disk"):
        piece = tokens[start : start + 4]
        chunk = Chunk(prefix_hash(parent, piece), piece, start, root=ROOT)
        index.add_orphan(tier, chunk, parent)
        parent = chunk.prefix_hash
    misplaced = Chunk(prefix_hash(parent, tokens[:4]), tokens[:4], start=99, root=ROOT)
    index.add_orphan("remote", misplaced, parent)
    assert index.match(ROOT, tokens) == ([], 0)
    adopted = index.adopt_orphans(index.top(ROOT, ROOT))
    assert [(tier, chunk.start) for tier, chunk in adopted] == [("remote", 0), ("disk", 4), ("disk", 8)]
    assert index.match(ROOT, tokens + tokens)[1] == 12
