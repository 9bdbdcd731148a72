import math

import numpy as np
import pytest
import torch

from sharpserve.confidence.answer_scores import Detector
from sharpserve.confidence.features import AnswerFeatures
from sharpserve.confidence.selection import (
    LOOKAHEAD_TOKENS,
    find_eligible_candidates,
    plan_forks,
    truncate_candidates,
)
from sharpserve.confidence.trace import GenerationTrace, ScoredToken, TokenStats


def build_trace(tokens=(1, 2, 3), text="Paris", *, is_complete=True, probabilities=None):
    stats = [TokenStats(math.log(value), 1, 0) for value in probabilities or [0.5] * len(tokens)]
    scored_tokens = [ScoredToken(index, "a", False) for index in range(len(tokens))]
    states = torch.zeros(len(tokens), 4, 2)
    return GenerationTrace(list(tokens), text, stats, states, is_complete, scored_tokens=scored_tokens)


def test_an_alternative_may_not_decline_be_empty_or_outlast_a_short_answer():
    candidates = [
        build_trace(),
        build_trace(text="I don't know."),
        build_trace(is_complete=False),
        build_trace(),
    ]
    candidates.append(build_trace(tokens=()))
    assert find_eligible_candidates(candidates, horizon=4) == [0, 3]
    assert find_eligible_candidates(candidates, horizon=3) == [0, 2, 3]


def test_the_first_uncertain_token_of_the_fact_weighs_most():
    trace = build_trace(range(9), probabilities=[0.25, 0.9, 0.25, 0.5, 0.9, 0.9, 0.9, 0.1, 0.1])
    base = AnswerFeatures(trace, None)
    assert plan_forks(base, 0.5) == ({0: 0}, 13)

    base.has_locator, base.answer_probabilities = True, np.array([1e-9, 1e-9, 1, 0.5, 1e-9, 1e-9, 1e-9, 1, 1])
    log_weights, _ = plan_forks(base, 0.5)
    weights = {index: math.exp(value) for index, value in log_weights.items()}
    assert weights == pytest.approx({0: 0, 2: 1, 3: 0.5 * 0.25}, abs=1e-6)


def test_candidates_are_compared_up_to_the_lookahead_after_the_last_fork():
    base, early, late = list(range(30)), [0, 99, 5], [0, 1, 2, *[99] * 20]
    traces = truncate_candidates(list(map(build_trace, (base, early, late))), has_locator=True)
    expected_lengths = [3 + LOOKAHEAD_TOKENS, 3, 3 + LOOKAHEAD_TOKENS]
    for name in ("tokens", "token_stats", "hidden_states", "scored_tokens"):
        assert [len(getattr(trace, name)) for trace in traces] == expected_lengths
    assert truncate_candidates([build_trace(base)], has_locator=True)[0].tokens == base


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I don't know.", True),
        ("I have no idea who that is. Can you tell me more?", True),
        ("I'm sorry, but as an AI, I don't have real-time data. Please check the news.", True),
        ('{"answer": "I am not sure"}', True),
        ("I\u2019m not able to provide that information.", True),
        ("I can't recall who won.", True),
        ("I don't have enough context to answer.", True),
        ("I apologize, but I couldn't find that.", True),
        ("Sorry, no idea.", True),
        ("Unknown", True),
        ("Unknown Pleasures", False),
        ("I'm not sure, but I think it was Austen.", False),
        ("Austen wrote it. I don't know when.", False),
        ("I'm sorry. I don't know.", True),
        ("I'm not sure. I think it was Austen.", False),
        ("I Can't Help Falling in Love", False),
        ("The book where God is not mentioned is Esther.", False),
        ("Bats do not lay eggs.", False),
        ("", False),
    ],
)
def test_an_answer_that_starts_by_declining_is_a_refusal(text, expected):
    assert build_trace(text=text).is_refusal == expected


def test_unfitted_detector_selects_by_lowest_token_score():
    candidates = [
        GenerationTrace(
            [1, 2], "a", [TokenStats(logprob, 0, 0) for logprob in logprobs], torch.empty(0), True
        )
        for logprobs in ([0, -1.5], [-1, -1], [-3, 0])
    ]
    index, confidence = Detector(12, {}).select_candidate(candidates)
    assert (index, confidence.score, confidence.calibrated) == (1, pytest.approx(math.exp(-1)), False)
