"""How well scores separate correct from incorrect answers. A higher score predicts a correct answer."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

CONFIDENCE_SCORE_NAME = "confidence"
TARGET_RECALL = 0.8  # Of correct answers, at the threshold at which `wrong_removed` is measured.
COVERAGES = np.linspace(0.05, 1, 20)  # The fractions of answers accepted along a risk-coverage curve.

_NUM_RESAMPLES = 1000
_NUM_BINS = 10

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]


class Estimate(BaseModel):
    """With its 95% bootstrap interval."""

    value: float
    low: float
    high: float


class DetectorResult(BaseModel):
    name: str
    auroc: Estimate
    wrong_removed: Estimate
    calibration_error: Estimate | None  # Only the confidence score is a probability.
    risks: list[float]  # The error rate among accepted answers, at each of COVERAGES.


def measure_detectors(
    scores: Mapping[str, Sequence[float]], is_correct: BoolArray, cluster_ids: NDArray[np.int64]
) -> list[DetectorResult]:
    """One result for each name in `scores`, or none unless both labels occur. Clusters are resampled."""
    weights = _build_bootstrap_weights(cluster_ids)
    weights = weights[(weights @ is_correct > 0) & (weights @ ~is_correct > 0)]
    if len(weights) == 0:
        return []
    return [_measure_detector(name, np.array(values), is_correct, weights) for name, values in scores.items()]


def measure_f1(is_predicted: BoolArray, is_positive: BoolArray, cluster_ids: NDArray[np.int64]) -> Estimate:
    """`is_positive` must have a true entry. Clusters are resampled."""
    weights = _build_bootstrap_weights(cluster_ids)
    weights = weights[weights @ is_positive > 0]
    true_positives = weights @ (is_predicted & is_positive)
    return _build_estimate(2 * true_positives / (weights @ is_predicted + weights @ is_positive))


def measure_ratio(
    numerators: FloatArray, denominators: FloatArray, cluster_ids: NDArray[np.int64]
) -> Estimate:
    """The ratio of the two sums. `denominators` must have a positive entry. Clusters are resampled."""
    weights = _build_bootstrap_weights(cluster_ids)
    weights = weights[weights @ denominators > 0]
    return _build_estimate(weights @ numerators / (weights @ denominators))


def _build_bootstrap_weights(cluster_ids: NDArray[np.int64]) -> FloatArray:
    """[1 + resamples, answers]: each answer's multiplicity. Row 0 is the original sample."""
    count = cluster_ids.max() + 1
    resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _NUM_RESAMPLES)
    return np.vstack([np.ones(count), resamples])[:, cluster_ids]


def _measure_detector(
    name: str, scores: FloatArray, labels: BoolArray, weights: FloatArray
) -> DetectorResult:
    correct, incorrect = (_sum_by_key(scores, weights * mask) for mask in (labels, ~labels))
    accepted, errors = (np.append(0, counts[0, ::-1].cumsum()) for counts in (correct + incorrect, incorrect))
    correct, incorrect = (counts / counts.sum(1, keepdims=True) for counts in (correct, incorrect))
    is_rejected = correct.cumsum(1) <= 1 - TARGET_RECALL + 1e-9
    bin_errors = _sum_by_key(np.minimum(scores * _NUM_BINS // 1, _NUM_BINS - 1), weights * (scores - labels))
    calibration_error = _build_estimate(abs(bin_errors).sum(1) / weights.sum(1))
    return DetectorResult(
        name=name,
        auroc=_build_estimate((correct * (incorrect.cumsum(1) - incorrect / 2)).sum(1)),
        wrong_removed=_build_estimate((incorrect * is_rejected).sum(1)),
        calibration_error=calibration_error if name == CONFIDENCE_SCORE_NAME else None,
        risks=(np.interp(COVERAGES * len(scores), accepted, errors) / (COVERAGES * len(scores))).tolist(),
    )


def _sum_by_key(keys: FloatArray, values: FloatArray) -> FloatArray:
    """For each row of `values`, its sum for each distinct key, in ascending order of key."""
    order = keys.argsort()
    return np.add.reduceat(values[:, order], np.unique(keys[order], return_index=True)[1], axis=1)


def _build_estimate(values: FloatArray) -> Estimate:
    low, high = np.quantile(values, [0.025, 0.975])
    return Estimate(value=values[0], low=low, high=high)
