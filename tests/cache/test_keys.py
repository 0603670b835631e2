"""Cache keys inside a scope."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvboost_triton.cache.keys import NO_SCOPE, SIGNATURE_KEYS, TOKEN_BITS, KeyScope, tokens_of

LARGEST = (1 << TOKEN_BITS) - 1


@given(st.text(), st.integers(0, 30), st.lists(st.integers(0, LARGEST) | st.just(LARGEST), max_size=60))
def test_a_key_is_no_token_and_stands_for_one_token(name, start, ids):
    scope = KeyScope(name, start)
    keys = scope.keys(array("i", ids))
    assert keys[:start].tolist() == ids[:start]
    assert all(key < 0 for key in keys[start:])
    assert tokens_of(keys).tolist() == ids
    assert [scope.key(position, token) for position, token in enumerate(ids)] == keys.tolist()


def test_stored_keys_stay_the_same():
    keys = KeyScope("alice", 1).keys(array("i", range(20)))
    assert keys[:3].tolist() + keys[-2:].tolist() == [0, -1950351362, -670040067, -1946157075, -899678228]


def test_no_two_names_have_one_signature():
    tokens = array("i", [7] * SIGNATURE_KEYS)
    all_keys = [KeyScope(name, 0).keys(tokens) for name in ["", "\ud800", *map(str, range(5000))]]
    assert len({keys.tobytes() for keys in all_keys}) == len(all_keys)
    assert [KeyScope("", 0).has_signed([keys[:5], keys[5:]]) for keys in all_keys[:2]] == [True, False]


def test_with_no_scope_nothing_is_copied():
    tokens = array("i", [1, 2])
    assert NO_SCOPE.keys(tokens) is tokens


def test_a_token_too_large_for_a_key():
    with pytest.raises(ValueError, match="give a cache_salt instead"):
        KeyScope("alice", 0).keys(array("i", [LARGEST + 1]))
