from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.evaluation.inference.method_groups import ContinuationTrie


def test_an_unbranched_path_ends_where_unfinished_choices_diverge():
    trie = ContinuationTrie([[1, 2, 3, 4], [1, 2, 5, 6, 7], [1, 8]])
    assert trie.get_unbranched_paths() == [[(), (1,), (1, 2)]]
    assert trie.get_unbranched_paths(parent=(1, 2)) == [[(1, 2, 3)], [(1, 2, 5), (1, 2, 5, 6)]]
    assert trie.next_tokens[(1,)] == [2, 8]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=6))
def test_paths_contain_each_prefix_once_and_after_its_parent(choices):
    trie, visited = ContinuationTrie(choices), []
    pending = trie.get_unbranched_paths()
    while pending:
        path = pending.pop()
        for prefix in path:
            assert not prefix or prefix[:-1] in visited
            visited.append(prefix)
        pending += trie.get_unbranched_paths(path[-1])
    assert sorted(visited) == sorted(
        {tuple(choice[:length]) for choice in choices for length in range(len(choice))}
    )
