"""The probability that the sources support a span, and that they support every span of an answer."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.grounding.features import (
    PROJECTION_SIZE,
    SourceVocabulary,
    SpanToken,
    compute_lexical_features,
    compute_span_features,
    extract_stems,
    hash_stem,
)
from sharpserve.confidence.grounding.weights import DomainLimits, GroundingWeights

_MIN_WORDS_FOR_LANGUAGE_CHECK = 9
_MIN_PROBABILITY = 1e-6


class GroundingDetector:
    def __init__(self, num_layers: int, profile_tensors: Mapping[str, Tensor]) -> None:
        self.layers = tuple(num_layers * sixths // 6 for sixths in (3, 4, 5))
        self._weights = weights = GroundingWeights.from_profile_tensors(profile_tensors)
        self.is_fitted = weights is not None
        thresholds: list[float] = weights.thresholds.tolist() if weights else [0.5, 0.5]
        self.span_threshold, self.answer_threshold = thresholds
        self._common_stems = frozenset(weights.common_stems.tolist() if weights else ())
        self._probes: dict[torch.device, Tensor] = {}

    @staticmethod
    def normalize_hidden_states(hidden_states: Tensor) -> Tensor:
        """Scales [tokens, layers, hidden_size] to unit length, which is the input of the probes."""
        return normalize(hidden_states, dim=2)

    def project_hidden_states(self, normalized_states: Tensor) -> Tensor:
        """Returns each token's `Projection`, which is all that the detector reads of the states."""
        assert self._weights is not None
        if (device := normalized_states.device) not in self._probes:
            self._probes[device] = self._weights.probes.to(device, non_blocking=True)
        return (normalized_states[:, None] * self._probes[device]).sum(3).flatten(1)

    def score_span(
        self,
        text: str,
        tokens: Sequence[SpanToken],
        vocabulary: SourceVocabulary,
        *,
        is_json_value: bool = False,
    ) -> Confidence:
        """`tokens` are those whose characters overlap the span."""
        assert self._weights is not None
        token_texts = [token.text for token in tokens]
        lexical = compute_lexical_features(text, token_texts, vocabulary, is_json_value=is_json_value)
        projections = np.reshape(
            [token.projection for token in tokens if token.projection], (-1, PROJECTION_SIZE)
        )
        features = np.append(compute_span_features(lexical, projections), 1)
        score = _compute_sigmoid(features @ self._weights.span_classifier.numpy())
        is_truncated = not tokens or len(projections) < len(tokens)
        reason = "the answer was cut off inside a span" if is_truncated else ""
        reason = reason or self.find_domain_violation(text, vocabulary, is_json_value=is_json_value)
        return Confidence(score, not reason, reason)

    def score_answer(self, spans: Sequence[Confidence]) -> Confidence:
        assert self._weights is not None
        if not spans:
            return Confidence(1.0, False, "the answer has no sentence or value")
        calibrator = self._weights.answer_calibrator.tolist()
        score = predict_answer_score(calibrator, [span.score for span in spans])
        reason = next((span.reason for span in spans if not span.calibrated), "")
        return Confidence(score, not reason, reason)

    def find_domain_violation(self, text: str, vocabulary: SourceVocabulary, *, is_json_value: bool) -> str:
        """Why the span is unlike the training data, or an empty string."""
        assert self._weights is not None
        limits = DomainLimits(*self._weights.domain_limits.tolist())
        if not (limits.allows_json if is_json_value else limits.allows_prose):
            return f"the detector wasn't checked on labelled {'JSON' if is_json_value else 'prose'}"
        if text.startswith("```"):
            return "the span is a code block"
        if vocabulary.word_count > limits.max_source_words:
            return f"the sources have more than {limits.max_source_words:.0f} words"
        common_count = sum(vocabulary.counts_by_hash.get(stem_hash, 0) for stem_hash in self._common_stems)
        if common_count < limits.min_common_fraction * max(vocabulary.word_count, 1):
            return "the sources aren't prose in the language that the detector was fitted on"
        is_known = [
            stem in vocabulary.stem_counts or hash_stem(stem) in self._common_stems
            for stem in extract_stems(text)
        ]
        min_known_count = 2 * limits.min_common_fraction * len(is_known)
        if len(is_known) >= _MIN_WORDS_FOR_LANGUAGE_CHECK and sum(is_known) < min_known_count:
            return "the answer isn't prose in the language that the detector was fitted on"
        return ""


def compute_answer_log_odds(calibrator: Sequence[float], span_scores: Sequence[float]) -> float:
    """The log-odds of the scores' product, corrected for correlation between spans.

    The correction grows with the number of spans. An answer of one span has that span's score.
    """
    exponent, slope = calibrator
    log_product = np.log(np.clip(span_scores, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)).sum()
    log_odds, span_count = log_product - np.log(-np.expm1(log_product)), len(span_scores)
    return float(log_odds * span_count**exponent + slope * np.log(span_count))


def predict_answer_score(calibrator: Sequence[float], span_scores: Sequence[float]) -> float:
    """All spans can't be more likely to be supported than one of them."""
    return min(_compute_sigmoid(compute_answer_log_odds(calibrator, span_scores)), *span_scores)


def _compute_sigmoid(log_odds: float) -> float:
    return float(np.exp(-np.logaddexp(0, -log_odds)))
