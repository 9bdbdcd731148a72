"""Finds score thresholds: for a target error rate, for the highest F1, and for forking."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from sharpserve.confidence.calibration.metrics import BoolArray, FloatArray


def find_threshold(target_error: float, scores: FloatArray, is_correct: BoolArray) -> float | None:
    """The lowest threshold whose error rate is within `target_error`, by a 95% Clopper-Pearson bound."""
    for threshold in np.arange(100) / 100:
        accepted = is_correct[scores >= threshold]
        if accepted.any() and betaincinv((~accepted).sum() + 1, accepted.sum(), 0.95) <= target_error:
            return float(threshold)
    return None


def find_best_f1_threshold(scores: FloatArray, targets: FloatArray) -> float:
    """The positive class is incorrect, or scored below the threshold. A target is P(correct), from 0 to 1."""
    thresholds = np.arange(1, 100) / 100
    is_flagged, errors = scores < thresholds[:, None], 1 - targets
    f1_scores = 2 * (is_flagged @ errors) / np.maximum(is_flagged.sum(1) + errors.sum(), 1)
    best_thresholds = thresholds[f1_scores == f1_scores.max()]
    return float(best_thresholds[len(best_thresholds) // 2])


def find_max_fork_score(scores: FloatArray, gains: NDArray[np.int64]) -> float:
    """The score above which `rerank` stops gaining. It is 0 unless the total gain is a standard error."""
    if gains.sum() <= np.sqrt(np.abs(gains).sum()):
        return 0.0
    thresholds = np.arange(1, 11) / 10
    return float(thresholds[((scores < thresholds[:, None]) @ gains >= gains.sum()).argmax()])
