"""The paired difference between two methods, with its confidence interval."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy.special import stdtrit

Scores = NDArray[np.float64]  # One for each question, from 0 to 1.


class Difference(BaseModel):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.mean:+.1f} [{100 * self.low:+.1f}, {100 * self.high:+.1f}]"


def compute_paired_difference(
    scores: Scores, baseline: Scores, cluster_ids: NDArray[np.int64], confidence: float = 0.95
) -> Difference:
    """A t interval in which each cluster of related questions counts once.

    Methods often change only a few answers, and an unadjusted t or bootstrap interval would make four
    improvements and no regression significant. So one pseudo-observation of each is added (Bonett and
    Price's adjustment). For scores between 0 and 1 that is conservative.
    """
    gains = scores - baseline
    sums = np.append(np.bincount(cluster_ids, gains), [1, -1])
    sizes = np.append(np.bincount(cluster_ids), [1, 1])
    center = sums.sum() / sizes.sum()
    standard_error = np.linalg.norm(sums - center * sizes) / sizes.sum()
    margin = stdtrit(len(sums) - 1, (1 + confidence) / 2) * standard_error
    return Difference(mean=gains.mean(), low=max(center - margin, -1), high=min(center + margin, 1))
