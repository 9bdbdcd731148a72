import numpy as np
import pytest
from scipy.stats import binomtest

from sharpserve.evaluation.scoring.statistics import compute_paired_difference


def compute_difference(improved, regressed, total, repeats=1):
    gains = np.repeat([1] * improved + [-1] * regressed + [0] * (total - improved - regressed), repeats)
    return compute_paired_difference(
        1.0 * (gains > 0), 1.0 * (gains < 0), np.repeat(np.arange(total), repeats)
    )


@pytest.mark.parametrize("improved", range(1, 9))
def test_a_few_improvements_are_significant_only_where_the_exact_test_agrees(improved):
    assert (compute_difference(improved, 0, 500).low > 0) == (binomtest(improved, improved).pvalue < 0.05)


def test_identical_scores_give_an_interval_of_nonzero_width():
    assert compute_difference(0, 0, 100).low < 0 < compute_difference(0, 0, 100).high


def test_repeating_a_question_does_not_narrow_the_interval():
    assert compute_difference(30, 20, 300, repeats=10).low < 0 < compute_difference(300, 200, 3000).low


@pytest.mark.parametrize(
    ("improved", "regressed", "total"), [(0.02, 0.01, 200), (0.15, 0.05, 60), (0.1, 0.1, 1000)]
)
def test_the_interval_has_95_percent_coverage(improved, regressed, total):
    samples = np.random.default_rng(0).multinomial(
        total, [improved, regressed, 1 - improved - regressed], 1000
    )
    intervals = [compute_difference(*counts[:2], total) for counts in samples]
    coverage = np.mean([interval.low <= improved - regressed <= interval.high for interval in intervals])
    assert 0.935 <= coverage <= 0.99
    assert all(interval.low <= interval.mean <= interval.high for interval in intervals)
