import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.cache.entropy import EntropyCache, EntropyCacheEntry
from sharpserve.cache.pages import PagePool
from sharpserve.cache.prefix import PrefixKeys

deterministic = settings(derandomize=True, deadline=None, database=None)
token_lists = st.lists(st.integers(0, 1), min_size=80, max_size=80)


@pytest.mark.slow
@deterministic
@given(token_lists, st.integers(0, 79), st.integers(0, 80), st.integers(0, 80))
def test_keys_are_equal_exactly_when_the_prefixes_are(first, flipped_index, length, other_length):
    second = [token ^ (position == flipped_index) for position, token in enumerate(first)]
    assert (PrefixKeys(first, "")[length] == PrefixKeys(second, "")[length]) == (length <= flipped_index)
    assert (PrefixKeys(first, "")[length] == PrefixKeys(first, "")[other_length]) == (length == other_length)
    assert PrefixKeys(first, "")[length] != PrefixKeys(first, "salt")[length]


@pytest.mark.slow
@deterministic
@given(token_lists, st.integers(0, 80), st.integers(0, 80))
def test_an_intervention_changes_only_the_keys_that_reach_it(tokens, start, length):
    key = PrefixKeys(tokens, "", b"mask", start)[length]
    assert (key == PrefixKeys(tokens, "")[length]) == (length <= start)
    assert (key == PrefixKeys(tokens, "", b"mask", start + 1)[length]) == (length <= start)


def test_eviction_shortens_the_oldest_prefix_from_its_end():
    pool, old, new = PagePool(4), PrefixKeys([1] * 64, ""), PrefixKeys([2] * 64, "")
    for keys in (old, new):
        pages = [pool.allocate_page(), pool.allocate_page()]
        pool.cache_prefix(keys[32], pages[0])
        pool.cache_prefix(keys[64], pages[1])
        pool.release_pages(pages)
    pool.allocate_page()
    assert (pool.find_prefix(old, 64).length, pool.find_prefix(new, 64).length) == (32, 64)


@deterministic
@given(st.lists(st.tuples(st.integers(0, 5), st.none() | st.integers(1, 30)), max_size=40))
def test_the_entropy_cache_keeps_the_most_recent_entries_that_fit(operations):
    cache, expected = EntropyCache(100), {}
    for key, float_count in operations:
        size = expected.pop(key, None)
        if float_count is None:
            entry = cache.get(key)
            assert (entry and entry.nbytes) == size
        else:
            cache.put(key, EntropyCacheEntry(torch.zeros(float_count)))
            size = 4 * float_count if float_count <= 25 else None
        if size:
            expected[key] = size
        while sum(expected.values()) > 100:
            del expected[next(iter(expected))]
        assert cache.nbytes == sum(expected.values())
