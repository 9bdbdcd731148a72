"""Finds the tokens of an output that state its fact, as opposed to phrasing and elaboration.

Stored locators depend on these features and on their order.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from sharpserve.confidence.trace import MAX_SCORED_TOKENS, GenerationTrace

NUM_LEXICAL_FEATURES = 7
_MAX_LOG_ODDS = 15.0  # Probabilities are divided by and subtracted from 1, so none may round to 0 or 1.

FloatArray = NDArray[np.float32]


def select_locator_layer(values: Tensor) -> Tensor:
    """[rows, Detector.layers, hidden_size] -> a view of the layer at two thirds of the depth."""
    return values[:, min(1, values.shape[1] - 1)]


def get_locator_states(hidden_states: Tensor) -> Tensor:
    return normalize(select_locator_layer(hidden_states), dim=1)


def keep_locator_states(trace: GenerationTrace) -> GenerationTrace:
    """Without the other layers' states, to save memory."""
    return replace(trace, hidden_states=get_locator_states(trace.hidden_states)[:, None])


def build_locator_inputs(trace: GenerationTrace) -> FloatArray:
    """For each scored token: its lexical features, the state that predicts it, and the one that reads it."""
    states = get_locator_states(trace.hidden_states).numpy()
    return np.hstack([_compute_lexical_features(trace), states, _shift_rows(states)])


def get_locator_directions(locator: Tensor) -> Tensor:
    """[2, hidden_size]: the coefficients of the two states. The bias is the last entry of `locator`."""
    return locator[NUM_LEXICAL_FEATURES:-1].view(2, -1)


def predict_answer_tokens(
    locator: Tensor | None, trace: GenerationTrace, projections: Tensor | None = None
) -> FloatArray:
    """The probability that each scored token is part of the fact. Without a `locator`, every token is.

    `projections` holds each position's dot products with the locator's directions.
    """
    if locator is None:
        return np.ones(len(trace.token_stats[:MAX_SCORED_TOKENS]), np.float32)
    if projections is None:
        projections = get_locator_states(trace.hidden_states) @ get_locator_directions(locator).T
    weights, (before, after) = locator.numpy(), projections.numpy().T
    log_odds = _compute_lexical_features(trace) @ weights[:NUM_LEXICAL_FEATURES] + weights[-1]
    log_odds = np.clip(log_odds + before + _shift_rows(after), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    probabilities: FloatArray = 1 / (1 + np.exp(-log_odds))
    return probabilities


def _shift_rows(values: FloatArray) -> FloatArray:
    """Each token's next position. No forward pass reads the last token, which keeps its own."""
    return np.concatenate([values[1:], values[-1:]])


def _compute_lexical_features(trace: GenerationTrace) -> FloatArray:
    """A fact is usually a name or a number that the prompt lacks, and comes before other uncertain tokens."""
    rows, name_count, total_entropy = [], 0, 0.0
    for index, (token, stats) in enumerate(zip(trace.scored_tokens, trace.token_stats, strict=False)):
        initial, is_word = token.text.strip()[:1], any(map(str.isalnum, token.text))
        is_name, is_new = initial.isupper() or initial.isdigit(), is_word and not token.is_in_prompt
        rows.append((is_word, is_name, is_new, is_name and is_new, index, name_count, total_entropy))
        name_count += is_name and is_new
        total_entropy += stats.entropy
    features = np.array(rows, np.float32)
    features[:, 4:] = np.log1p(features[:, 4:])
    return features
