import math

import pytest

from sharpserve.engine.speculation.estimates import MovingAverage, StepCostCurve


def build_curve(samples):
    curve = StepCostCurve(1, 16)
    for row_count, seconds in samples:
        curve.add_sample(row_count, seconds)
    return curve


def test_unmeasured_costs_are_optimistic_up_to_two_rows_past_the_measured_ones():
    assert build_curve([(1, 1), (3, 1), (3, 1)]).estimate_seconds(1) == math.inf
    curve = build_curve([(1, 1), (5, 3)] * 2)
    assert [curve.estimate_seconds(rows) for rows in (1, 3, 5, 7, 8)] == [1, 1, 3, 3, math.inf]


def test_one_outlier_is_ignored():
    assert build_curve([(1, 1), (1, 1), (3, 50), (3, 1.2)]).estimate_seconds(3) == 1.2


def test_a_slowdown_scales_the_row_counts_that_it_was_not_measured_at():
    curve = build_curve([(1, 1), (4, 1.5)] * 5 + [(4, 3)] * 30)
    assert curve.estimate_seconds(4) == pytest.approx(3, rel=0.05)
    assert curve.estimate_seconds(1) > 1.4


def test_a_stale_cost_expires():
    curve = build_curve([(1, 1), (2, 9)] * 2 + [(1, 1)] * 600)
    assert curve.estimate_seconds(2) == 1


def test_an_average_follows_recent_samples_and_decays_to_its_prior():
    average = MovingAverage(0.5, 4)
    for sample in [1] * 1000 + [0] * 200:
        average.add_sample(sample)
    assert average.value < 0.05
    for _ in range(500):
        average.decay_to_prior()
    assert average.value == pytest.approx(0.5, abs=0.01)
