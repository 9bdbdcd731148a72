"""The detection metrics, against scikit-learn and against their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from sharpserve.confidence.calibration.metrics import CONFIDENCE_SCORE_NAME, measure_detectors
from sharpserve.confidence.calibration.thresholds import find_threshold


def measure_scores(scores, is_correct, cluster_ids=None):
    cluster_ids = np.arange(len(scores)) if cluster_ids is None else cluster_ids
    return measure_detectors({CONFIDENCE_SCORE_NAME: scores}, np.array(is_correct), cluster_ids)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8), st.booleans()), max_size=40))
def test_metrics_match_their_definitions_with_tied_scores(answers):
    eighths, is_correct = map(np.array, zip((3, True), (5, False), *answers, strict=True))
    scores = eighths / 8
    [result] = measure_scores(scores, is_correct)
    assert result.auroc.value == pytest.approx(roc_auc_score(is_correct, scores))
    threshold = max(score for score in scores if (scores[is_correct] >= score).mean() >= 0.8)
    assert result.wrong_removed.value == pytest.approx((scores[~is_correct] < threshold).mean())
    # Each distinct score has its own bin.
    bin_errors = [abs((scores - is_correct)[eighths == value].sum()) for value in range(9)]
    assert result.calibration_error.value == pytest.approx(sum(bin_errors) / len(scores))
    assert result.risks[-1] == pytest.approx(1 - is_correct.mean())


def test_risk_is_zero_while_only_correct_answers_are_accepted():
    [result] = measure_scores(np.linspace(0, 1, 40), [False] * 20 + [True] * 20)
    assert result.risks[:10] == [0] * 10
    assert result.risks[14] == pytest.approx(1 / 3)


def test_repeated_questions_do_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    scores = rng.random(100)
    is_correct = rng.random(100) < scores
    [original] = measure_scores(scores, is_correct)
    [repeated] = measure_scores(np.tile(scores, 4), np.tile(is_correct, 4), np.tile(np.arange(100), 4))
    assert original.auroc.low < original.auroc.value - 0.05
    assert repeated.auroc.low == pytest.approx(original.auroc.low)


def test_single_label_gives_no_results():
    assert measure_scores([0.1, 0.9], [False, False]) == []


def test_threshold_meets_the_target_error_and_requires_enough_answers():
    rng = np.random.default_rng(0)
    scores = rng.random(5000)
    threshold = find_threshold(0.2, scores, rng.random(5000) < scores)
    assert 0.6 <= threshold < 0.68  # Above threshold t, the true error rate is (1 - t) / 2.
    assert find_threshold(0.2, np.full(5, 0.9), np.full(5, True)) is None
