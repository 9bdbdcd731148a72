"""Fits the locator of answer tokens. A correct output shows where they are: they match a reference answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from sharpserve.confidence.answer_tokens import NUM_LEXICAL_FEATURES, build_locator_inputs
from sharpserve.confidence.trace import GenerationTrace

_MIN_ANSWERS = 10
_C = 0.003
_LEXICAL_SCALE = 10.0  # A larger input is regularized less. The states' entries are scaled to about 1.


class LocatedAnswer(NamedTuple):
    trace: GenerationTrace
    token_range: range  # Of its scored tokens.


def fit_locator(answers: Sequence[LocatedAnswer]) -> Tensor | None:
    """A logistic regression's coefficients and bias, or None if `answers` are too few."""
    labels = [index in item.token_range for item in answers for index in range(len(item.trace.scored_tokens))]
    if len(answers) < _MIN_ANSWERS or all(labels):
        return None
    inputs = np.concatenate([build_locator_inputs(answer.trace) for answer in answers])
    mean, scales = inputs.mean(0), np.full(inputs.shape[1], answers[0].trace.hidden_states.shape[2] ** 0.5)
    scales[:NUM_LEXICAL_FEATURES] = _LEXICAL_SCALE
    inputs -= mean
    inputs *= scales
    model = LogisticRegression(C=_C, max_iter=300, tol=1e-3).fit(inputs, labels)
    slopes = model.coef_[0] * scales
    return torch.tensor([*slopes, model.intercept_[0] - slopes @ mean], dtype=torch.float32)
