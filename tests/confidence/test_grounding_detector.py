"""Span features, scores and the conditions for `calibrated`."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.confidence.grounding.features import (
    SourceVocabulary,
    SpanToken,
    compute_lexical_features,
    compute_span_features,
    extract_stems,
    hash_stem,
)
from tests.support.grounding import build_grounding_tensors

SOURCE = "The bridge opened in 1987. It carries 1,200 cars a day."
VOCABULARY = SourceVocabulary([SOURCE])
TENSORS = build_grounding_tensors(6, 4) | {
    "grounding_common_stems": torch.tensor([hash_stem(stem) for stem in ("the", "in", "it", "a", "is")]),
    "grounding_domain_limits": torch.tensor([30, 0.1, 1, 0]),
}
DETECTOR = GroundingDetector(6, TENSORS)


def build_tokens(text):
    return [SpanToken(f" {word}", (1.0, 0.0, -1.0, 0.0, 0.0, 0.0)) for word in text.split()]


def test_stems_ignore_case_suffixes_and_thousands_separators_but_no_digit():
    assert extract_stems("Carried 1,200, 1234567 in 東京") == ["carri", "1200", "1234567", "in", "東", "京"]


def test_the_features_that_stored_detectors_depend_on():
    token_texts = ["It", " opened", " in", " Os", "lo", " in", " 19", "78", "."]
    lexical = compute_lexical_features("".join(token_texts), token_texts, VOCABULARY, is_json_value=False)
    assert lexical.token_weights.tolist() == [0.15, 0.15, 0.15, 1.15, 1.15, 0.15, 1.15, 1.15, 0.15]
    projections = np.zeros((9, 6))
    projections[3], projections[8] = (-1, 1, 0, 5, 5, 5), (0, 0, 0, 0, 0, 2)
    mean = 1.15 / 5.35
    expected = [-mean, mean, 2, -1, 0, 0, math.log(3), 4 / 5, 1, 1, math.log(7), 0]
    assert compute_span_features(lexical, projections).tolist() == pytest.approx(expected)


def test_no_bigram_crosses_two_sources():
    assert SourceVocabulary(["a b", "c"]).bigrams == {("a", "b")}


@pytest.mark.parametrize(
    ("text", "source", "is_json_value", "expected_reason"),
    [
        ("It is a blue bridge that was built in the north.", SOURCE, False, ""),
        ("1987", SOURCE, True, "wasn't checked on labelled JSON"),
        ("```\nopen(1987)\n```", SOURCE, False, "code block"),
        ("It is blue.", SOURCE * 3, False, "more than 30 words"),
        ("It is blue.", "Le pont est ouvert depuis 1987.", False, "the sources aren't prose in the language"),
        ("It is blue.", "", False, "the sources aren't prose in the language"),
        ("Le pont est ouvert aux voitures depuis cette année.", SOURCE, False, "the answer isn't prose"),
    ],
)
def test_only_input_like_the_training_data_is_calibrated(text, source, is_json_value, expected_reason):
    vocabulary = SourceVocabulary([source])
    confidence = DETECTOR.score_span(text, build_tokens(text), vocabulary, is_json_value=is_json_value)
    assert expected_reason in confidence.reason
    assert confidence.calibrated == (not expected_reason)


def test_a_span_whose_last_token_has_no_projection_is_not_calibrated():
    confidence = DETECTOR.score_span("It is", [*build_tokens("It"), SpanToken(" is", None)], VOCABULARY)
    assert (confidence.calibrated, confidence.reason) == (False, "the answer was cut off inside a span")


def test_an_answer_combines_its_spans():
    assert not DETECTOR.score_answer([]).calibrated
    confidence = DETECTOR.score_answer([Confidence(0.9, True), Confidence(0.5, False, "why")])
    assert confidence == Confidence(pytest.approx(0.45), False, "why")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.text(max_size=5), max_size=6), st.floats(-1e4, 1e4), st.text(max_size=20), st.booleans())
def test_any_span_has_a_probability(token_texts, value, source, has_projections):
    tokens = [SpanToken(text, (value,) * 6 if has_projections else None) for text in token_texts]
    assert 0 <= DETECTOR.score_span("".join(token_texts), tokens, SourceVocabulary([source])).score <= 1


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=300))
def test_an_answer_never_outscores_one_of_its_spans(scores):
    assert 0 <= DETECTOR.score_answer([Confidence(score, True) for score in scores]).score <= min(scores)
