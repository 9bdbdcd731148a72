"""The detector, fitted on synthetic traces with known labels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from sharpserve.confidence.answer_scores import Detector
from sharpserve.confidence.answer_tokens import predict_answer_tokens
from sharpserve.confidence.calibration.fitting import (
    DomainStates,
    extract_features,
    fit_detector_weights,
    get_prompt_state,
)
from sharpserve.confidence.calibration.locator_fitting import LocatedAnswer, fit_locator
from sharpserve.confidence.calibration.thresholds import find_max_fork_score
from sharpserve.confidence.trace import MAX_SCORED_TOKENS, GenerationTrace, ScoredToken, TokenStats

pytestmark = pytest.mark.slow

HIDDEN_SIZE = 24
AXES = torch.eye(HIDDEN_SIZE)


def build_trace(rng, signal, *, length=3, domain_axis=1):
    """Axis 0 of the hidden states predicts correctness, and the prompt lies along `domain_axis`."""
    noise = rng.normal(size=(min(length, MAX_SCORED_TOKENS), 4, HIDDEN_SIZE))
    hidden_states = torch.tensor(noise).float() + 8 * AXES[domain_axis]
    hidden_states[1:] += signal * AXES[0]
    token_stats = [TokenStats(-rng.random(), rng.random(), rng.random()) for _ in range(length)]
    tokens, text = rng.integers(10**6, size=length).tolist(), f"word{rng.integers(99)}"
    scored_tokens = [ScoredToken(index, "word", False) for index in range(len(hidden_states))]
    return GenerationTrace(tokens, text, token_stats, hidden_states, True, scored_tokens=scored_tokens)


def build_located_answer(rng):
    """The state after reading the one token of the fact lies along axis 3."""
    trace, index = build_trace(rng, 0, length=8), rng.integers(7)
    trace.hidden_states[index + 1] += 8 * AXES[3]
    return LocatedAnswer(trace, range(index, index + 1))


def fit_synthetic_locator():
    rng = np.random.default_rng(0)
    return fit_locator([build_located_answer(rng) for _ in range(100)])


def generate_examples(count, seed, signal_scale=1):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        signals = rng.normal(size=3)
        is_correct = rng.random(3) < 1 / (1 + np.exp(1 - 2 * signals))
        yield [build_trace(rng, signal_scale * signal) for signal in signals], is_correct


def fit_examples(examples, repeat_count=1):
    rng = np.random.default_rng(0)
    domain_states = (
        torch.cat([get_prompt_state(build_trace(rng, 0, domain_axis=axis)) for _ in range(30)])
        for axis in (1, 2)
    )
    locator = fit_synthetic_locator()
    features = [extract_features(*example, locator) for example in examples] * repeat_count
    cluster_ids = np.tile(np.arange(len(examples)), repeat_count)
    return fit_detector_weights(features, cluster_ids, DomainStates(*domain_states), locator)


@pytest.fixture(scope="module")
def detector():
    return Detector(12, fit_examples(list(generate_examples(300, 0))).weights.to_profile_tensors())


def test_base_and_selected_scores_are_calibrated_on_new_examples(detector):
    rows = []
    for candidates, is_correct in generate_examples(400, 1):
        index, confidence = detector.select_candidate(candidates)
        base_score = detector.predict_confidence(candidates[0]).score
        rows.append((base_score, is_correct[0], confidence.score, is_correct[index]))
    base_scores, base_labels, selected_scores, selected_labels = np.array(rows).T
    assert roc_auc_score(base_labels, base_scores) > 0.75
    assert selected_labels.mean() > base_labels.mean() + 0.15
    assert base_scores.mean() == pytest.approx(base_labels.mean(), abs=0.06)
    assert selected_scores.mean() == pytest.approx(selected_labels.mean(), abs=0.06)


def test_repeated_examples_do_not_leak_into_held_out_scores():
    noise = list(generate_examples(120, 2, signal_scale=0))
    base_labels = [is_correct[0] for _, is_correct in noise]
    assert roc_auc_score(base_labels * 3, fit_examples(noise, repeat_count=3).scores) < 0.62


def test_only_in_domain_answers_are_calibrated(detector):
    rng = np.random.default_rng(3)
    in_domain = build_trace(rng, 1)
    assert detector.predict_confidence(in_domain).calibrated
    out_of_domain = {
        "truncated": replace(in_domain, is_complete=False),
        "long": build_trace(rng, 1, length=MAX_SCORED_TOKENS + 1),
        "code": replace(in_domain, text="Run `ls`."),
        "verse": replace(in_domain, text="Rain falls\non the roof\nall night"),
        "out-of-domain prompt": build_trace(rng, 1, domain_axis=2),
        "refusal": replace(in_domain, text="I don't know."),
        "blank": replace(in_domain, text=" "),
        "empty": GenerationTrace([], "", [], torch.empty(0, 4, 0), True),
    }
    assert [
        name for name, trace in out_of_domain.items() if detector.predict_confidence(trace).calibrated
    ] == []


def test_score_is_independent_of_contextual_entropy(detector):
    trace = build_trace(np.random.default_rng(4), 1)
    token_stats = [stats._replace(contextual_entropy=5.0) for stats in trace.token_stats]
    assert detector.predict_confidence(
        replace(trace, token_stats=token_stats)
    ) == detector.predict_confidence(trace)


def test_the_locator_finds_the_fact_from_states_or_from_their_projections(detector):
    rng = np.random.default_rng(5)
    for trace, token_range in (build_located_answer(rng) for _ in range(20)):
        projected = replace(trace, projections=detector.project_hidden_states(trace.hidden_states))
        probabilities = predict_answer_tokens(detector.locator, trace)
        assert probabilities[:-1].argmax() in token_range
        assert detector.extract_features(projected).answer_probabilities == pytest.approx(
            probabilities, abs=1e-5
        )


def test_rerank_forks_only_where_the_fit_showed_a_gain(detector):
    rng = np.random.default_rng(6)
    doubtful = build_trace(rng, -2)
    assert detector.can_improve_answer(doubtful)
    without_evidence = {
        "refusal": replace(doubtful, text="I don't know."),
        "passage": replace(doubtful, has_passage=True),
        "out-of-domain prompt": build_trace(rng, -2, domain_axis=2),
        "certain": build_trace(rng, 6),
    }
    assert [name for name, trace in without_evidence.items() if detector.can_improve_answer(trace)] == []


def test_a_fit_without_alternatives_never_forks():
    examples = [(candidates[:1], is_correct[:1]) for candidates, is_correct in generate_examples(100, 0)]
    detector = Detector(12, fit_examples(examples).weights.to_profile_tensors())
    assert not any(detector.can_improve_answer(trace) for [trace], _ in examples)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([1, 1, 1, 0, 0], 0.6), ([1, 1, 1, 1, -1], 0.6), ([1, 1, -1, 1, -1], 0), ([0] * 5, 0)],
)
def test_max_fork_score_is_the_lowest_that_keeps_a_clear_gain(gains, expected):
    assert find_max_fork_score(np.array([0.15, 0.35, 0.55, 0.75, 0.95]), np.array(gains)) == expected
