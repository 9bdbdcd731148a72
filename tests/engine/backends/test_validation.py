"""The error measure of the comparison at load."""

import pytest
import torch

from sharpserve.engine.backends.validation import Baseline, validate_backend

EXPECTED = torch.ones(2, 5, 4)  # [layers, positions, features]


def validate_with_scaled_outputs(index, factor):
    actual = EXPECTED.clone()
    actual[index] *= factor
    return validate_backend(None, Baseline(lambda _: [EXPECTED, actual], [EXPECTED] * 2), tolerance=0.1)


def test_an_error_within_the_tolerance_is_returned():
    assert validate_with_scaled_outputs(1, 1.05) == pytest.approx(0.05, abs=1e-6)


def test_an_outlier_at_one_position_is_accepted():
    assert validate_with_scaled_outputs((1, 3), 10) == 0


@pytest.mark.parametrize(("index", "factor"), [(1, 1.2), ((1, 3), torch.nan)])
def test_an_incorrect_layer_or_any_nan_is_rejected(index, factor):
    with pytest.raises(ValueError, match=r"above the tolerance of 0\.1"):
        validate_with_scaled_outputs(index, factor)
