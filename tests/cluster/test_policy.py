"""The routing of requests to replicas."""

import pickle
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.cluster.policy import PrefixAwarePolicy, RoutedRequest


def build_prompt(length, seed=0):
    return random.Random(seed).choices(range(1, 256), k=length)


SYSTEM_PROMPT = build_prompt(100)


def route_request(policy, prompt, replica_ids, *, cache_salt="", unfinished_choice_count=0):
    """Returns the selected replica, or None. Ties go to the first of `replica_ids`."""
    request = RoutedRequest(b"", prompt, cache_salt, unfinished_choice_count)
    replica_id = next(iter(policy.rank_replicas(request, replica_ids)), None)
    policy.assign_request(request, replica_id)
    return replica_id


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 100), st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), max_size=30))
def test_turns_follow_their_conversation_although_all_replicas_have_the_system_prompt(system_length, turns):
    policy, expected_ids = PrefixAwarePolicy(capacity=8), "abab"
    prompts = [[*SYSTEM_PROMPT[:system_length], 1000 + index] for index in range(4)]
    for prompt, replica_id in zip(prompts, expected_ids, strict=True):
        request = RoutedRequest(b"", prompt, "", 0)
        policy.rank_replicas(request, "ab")
        policy.assign_request(request, replica_id)
    for index, length in turns:
        prompts[index] = prompts[index] + build_prompt(length, seed=length)
        expected_id = expected_ids[index]
        assert route_request(policy, prompts[index], "ba" if expected_id == "a" else "ab") == expected_id


def test_different_salts_share_no_prefix():
    policy = PrefixAwarePolicy(capacity=8)
    assert route_request(policy, SYSTEM_PROMPT, "ab", cache_salt="one") == "a"
    assert route_request(policy, SYSTEM_PROMPT, "ba", cache_salt="one") == "a"
    assert route_request(policy, SYSTEM_PROMPT, "ba", cache_salt="two") == "b"


def test_a_burst_of_one_prompt_is_balanced_up_to_the_capacity():
    policy = PrefixAwarePolicy(capacity=8)
    replica_ids = [route_request(policy, SYSTEM_PROMPT, "abc", unfinished_choice_count=1) for _ in range(25)]
    assert replica_ids[:4] == ["a", "a", "a", "b"]
    assert Counter(replica_ids) == {"a": 8, "b": 8, "c": 8, None: 1}


def test_each_unfinished_choice_counts_toward_the_capacity():
    policy = PrefixAwarePolicy(capacity=8)
    request, next_request = (RoutedRequest(b"", [1], "", count) for count in (9, 1))
    assert policy.rank_replicas(request, "a") == ["a"]
    policy.assign_request(request, "a")
    assert policy.rank_replicas(next_request, "a") == []
    request.unfinished_choice_count = 7
    assert policy.rank_replicas(next_request, "a") == ["a"]


def test_a_rerouted_request_is_counted_once():
    policy, request = PrefixAwarePolicy(capacity=1), RoutedRequest(b"", SYSTEM_PROMPT, "", 1)
    for _ in range(3):
        assert policy.rank_replicas(request, "ab") == ["a", "b"]
        policy.assign_request(request, "a")
    policy.assign_request(request, "b")
    assert policy.rank_replicas(RoutedRequest(b"", [1], "", 1), "ab") == ["a"]


def test_removed_replicas_and_old_prompts_are_evicted(monkeypatch):
    monkeypatch.setattr("sharpserve.cluster.policy._MAX_INDEXED_KEYS", 4)
    policy = PrefixAwarePolicy(capacity=8)
    assert route_request(policy, SYSTEM_PROMPT, "ab") == "a"
    assert route_request(policy, build_prompt(100, seed=1), "ab") == "a"
    assert route_request(policy, SYSTEM_PROMPT, "ba") == "b"
    assert route_request(policy, [1], "a") == "a"
    assert route_request(policy, SYSTEM_PROMPT, "ab") == "a"


def test_only_the_payload_is_pickled():
    assert pickle.loads(pickle.dumps(RoutedRequest(b"payload", SYSTEM_PROMPT, "salt", 1))) == b"payload"
