"""The grounding fit, on hidden states with a known signal."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from sharpserve.confidence.calibration.grounding_fitting import (
    LabelledAnswer,
    LabelledSpan,
    fit_grounding_weights,
)
from sharpserve.confidence.calibration.metrics import measure_f1
from sharpserve.confidence.calibration.thresholds import find_best_f1_threshold
from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.confidence.grounding.features import SourceVocabulary, SpanToken

VOCABULARY = SourceVocabulary(["the bridge"])
TOKEN_TEXTS = ["the", " bridge"]


def build_answers(count, seed, *, signal=1.5, hidden_size=8, has_span_labels=True):
    """Each has three spans of two tokens. One dimension of the middle layer is lower if unsupported."""
    generator, answers = np.random.default_rng(seed), []
    for index in range(count):
        labels = generator.random(3) > 0.2
        states = generator.normal(3, 1, (6, 3, hidden_size)).astype(np.float32)
        states[:, 1, 0] += signal * labels.repeat(2)
        span_labels = labels.tolist() if has_span_labels or labels.all() else [None] * 3
        spans = [
            LabelledSpan("the bridge", TOKEN_TEXTS, slice(2 * span_index, 2 * span_index + 2), label)
            for span_index, label in enumerate(span_labels)
        ]
        answers.append(LabelledAnswer(spans, bool(labels.all()), False, VOCABULARY, index // 2, states.copy))
    return answers


def score_spans(detector, answer):
    projections = detector.project_hidden_states(torch.from_numpy(answer.load_states())).tolist()
    tokens = list(map(SpanToken, TOKEN_TEXTS * 3, map(tuple, projections)))
    return [detector.score_span(span.text, tokens[span.token_slice], VOCABULARY) for span in answer.spans]


@pytest.mark.slow
@pytest.mark.parametrize("has_span_labels", [True, False])
def test_the_stored_weights_are_accurate_and_calibrated_on_new_answers(has_span_labels):
    fit = fit_grounding_weights(build_answers(300, 0, has_span_labels=has_span_labels), [])
    detector, answers = GroundingDetector(6, fit.weights.to_profile_tensors()), build_answers(300, 1)
    spans = [score_spans(detector, answer) for answer in answers]
    assert all(span.calibrated for answer_spans in spans for span in answer_spans)
    span_scores = [span.score for answer_spans in spans for span in answer_spans]
    span_labels = [span.is_supported for answer in answers for span in answer.spans]
    assert roc_auc_score(span_labels, span_scores) > 0.9  # The optimum is 0.93.
    assert np.mean(span_scores) == pytest.approx(np.mean(span_labels), abs=0.04)
    scores = np.array([detector.score_answer(answer_spans).score for answer_spans in spans])
    labels = np.array([answer.is_supported for answer in answers])
    assert scores.mean() == pytest.approx(labels.mean(), abs=0.06)
    assert f1_score(~labels, scores < detector.answer_threshold) > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("has_span_labels", [True, False])
def test_cross_validated_scores_find_no_signal_in_noise(has_span_labels):
    answers = build_answers(200, 0, signal=0, hidden_size=300, has_span_labels=has_span_labels)
    fit = fit_grounding_weights(answers, [])
    assert roc_auc_score([answer.is_supported for answer in answers], fit.answer_scores) < 0.6


def test_the_threshold_is_in_the_middle_of_the_best_range():
    assert find_best_f1_threshold(np.array([0.1, 0.2, 0.61, 0.9]), np.array([0.0, 0, 1, 1])) == 0.41


def test_f1_matches_scikit_learn():
    is_predicted, is_positive = np.random.default_rng(0).random((2, 60)) < 0.4
    estimate = measure_f1(is_predicted, is_positive, np.arange(60) // 3)
    assert estimate.low < estimate.value == pytest.approx(f1_score(is_positive, is_predicted))
