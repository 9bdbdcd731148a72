"""Fits the grounding detector by stacking: probes, a span classifier, and a calibrator for answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from sharpserve.confidence.calibration.fitting import MIN_EXAMPLES_PER_CLASS, NUM_FOLDS
from sharpserve.confidence.calibration.metrics import FloatArray
from sharpserve.confidence.calibration.thresholds import find_best_f1_threshold
from sharpserve.confidence.grounding.detector import compute_answer_log_odds, predict_answer_score
from sharpserve.confidence.grounding.features import (
    NUM_PROBES,
    LexicalFeatures,
    SourceVocabulary,
    compute_lexical_features,
    compute_span_features,
    extract_stems,
    hash_stem,
)
from sharpserve.confidence.grounding.weights import DomainLimits, GroundingWeights

_PROBE_C = 2.5  # Divided by the hidden size.
_STACKING_C = 0.3
_CALIBRATOR_PENALTY = 2.0
_NUM_EM_ITERATIONS = 3
_NUM_COMMON_STEMS = 100
_MIN_COMMON_FRACTION = 0.1


class LabelledSpan(NamedTuple):
    text: str
    token_texts: list[str]
    token_slice: slice  # Of the answer's tokens.
    is_supported: bool | None  # None if only the answer has a label.


class LabelledAnswer(NamedTuple):
    spans: list[LabelledSpan]
    is_supported: bool
    is_json: bool
    vocabulary: SourceVocabulary
    cluster_id: int
    load_states: Callable[[], NDArray[np.float32]]  # [tokens, NUM_PROBES, hidden_size], normalized.

    @property
    def fold(self) -> int:
        return self.cluster_id % NUM_FOLDS


class GroundingFit(NamedTuple):
    """The scores are cross-validated, and omit the synthetic answers."""

    weights: GroundingWeights
    span_scores: list[FloatArray]  # By answer.
    answer_scores: FloatArray


class _HasLabel(Protocol):
    @property
    def is_supported(self) -> bool: ...

    @property
    def is_json(self) -> bool: ...


def has_both_classes(answers: Sequence[_HasLabel], *, is_json: bool) -> bool:
    counts = Counter(answer.is_supported for answer in answers if answer.is_json == is_json)
    return min(counts[True], counts[False]) >= MIN_EXAMPLES_PER_CLASS


def fit_grounding_weights(
    answers: Sequence[LabelledAnswer],
    synthetic_answers: Sequence[LabelledAnswer],
    *,
    is_representative: bool = True,
) -> GroundingFit:
    """The synthetic answers train only the probes and the span classifier. Every answer has a span.

    Without `is_representative`, no score of the detector is flagged as calibrated.
    """
    labels = _SpanLabels([*answers, *synthetic_answers])
    probes, features = _fit_probes([*answers, *synthetic_answers], labels)
    classifiers = labels.fit_folds(features, _STACKING_C)
    scores = expit((features * classifiers[labels.folds, :-1]).sum(1) + classifiers[labels.folds, -1])
    span_scores = np.split(scores, labels.answer_starts[1:])[: len(answers)]

    pairs = list(zip(answers, span_scores, strict=True))
    calibrators = [
        _fit_answer_calibrator([pair for pair in pairs if pair[0].fold != fold])
        for fold in range(NUM_FOLDS + 1)
    ]
    answer_scores = np.array(
        [predict_answer_score(calibrators[answer.fold], values.tolist()) for answer, values in pairs]
    )
    span_count = sum(map(len, span_scores))
    thresholds = [
        find_best_f1_threshold(scores[:span_count], labels.estimate_targets(scores)[:span_count]),
        find_best_f1_threshold(answer_scores, np.array([answer.is_supported for answer in answers], float)),
    ]
    weights = GroundingWeights(
        torch.from_numpy(probes).float().contiguous(),
        torch.from_numpy(classifiers[-1]),
        torch.tensor(calibrators[-1], dtype=torch.float64),
        torch.tensor(thresholds, dtype=torch.float64),
        torch.tensor(_find_common_stems(answers)),
        torch.tensor(_compute_domain_limits(answers, is_representative), dtype=torch.float64),
    )
    return GroundingFit(weights, span_scores, answer_scores)


class _SpanLabels:
    """The labels of all spans. Where only an answer has one, its spans' labels are latent."""

    def __init__(self, answers: Sequence[LabelledAnswer]) -> None:
        self._span_counts = [len(answer.spans) for answer in answers]
        self.answer_starts = np.cumsum([0, *self._span_counts[:-1]])
        self.folds = np.repeat([answer.fold for answer in answers], self._span_counts)
        self._labels = np.array([span.is_supported for answer in answers for span in answer.spans], float)
        self._is_latent = np.isnan(self._labels)

    def estimate_targets(self, scores: FloatArray) -> FloatArray:
        """Each span's label, or its probability of support given that some span of its answer has none."""
        scores = np.minimum(scores, 1 - 1e-6)
        products = np.multiply.reduceat(scores, self.answer_starts).repeat(self._span_counts)
        return np.where(self._is_latent, np.clip(1 - (1 - scores) / (1 - products), 0, 1), self._labels)

    def fit_folds(self, inputs: NDArray[np.floating], c: float) -> FloatArray:
        """Logistic regressions, each as coefficients and a bias. Row k omits fold k, and the last nothing."""
        mean, std = inputs.mean(0), np.maximum(inputs.std(0), 1e-6)
        scaled, models = (inputs - mean) / std, []
        for fold in range(NUM_FOLDS + 1):
            model = LogisticRegression(C=c, max_iter=500, warm_start=True)
            scores = np.ones(len(inputs))
            # Expectation-maximization runs inside the fold. Shared targets would leak the held-out labels.
            for _ in range(_NUM_EM_ITERATIONS if self._is_latent.any() else 1):
                targets = self.estimate_targets(scores)
                # A fractional target becomes two weighted rows, one of each class.
                class_weights = np.stack([1 - targets, targets]) * (self.folds != fold)
                classes, rows = class_weights.nonzero()
                model.fit(scaled[rows], classes, class_weights[classes, rows])
                scores = model.predict_proba(scaled)[:, 1].astype(np.float64)
            slopes = model.coef_[0].astype(np.float64) / std
            models.append(np.append(slopes, model.intercept_[0] - slopes @ mean))
        return np.array(models)


def _fit_probes(answers: Sequence[LabelledAnswer], labels: _SpanLabels) -> tuple[FloatArray, FloatArray]:
    """Returns the probes, and each span's features under the probes that omit its fold.

    The per-token states can exceed memory, so each of the two passes loads them again.
    """
    hidden_size = answers[0].load_states().shape[2]
    pooled_states = np.empty((NUM_PROBES, len(labels.folds), 2 * hidden_size), np.float32)
    lexical_features: list[LexicalFeatures] = []
    for answer in answers:
        states = answer.load_states()
        for text, token_texts, token_slice, _ in answer.spans:
            lexical = compute_lexical_features(
                text, token_texts, answer.vocabulary, is_json_value=answer.is_json
            )
            mean_state = np.average(states[token_slice], 0, lexical.token_weights)
            pooled_states[:, len(lexical_features)] = np.hstack([mean_state, states[token_slice][-1]])
            lexical_features.append(lexical)
    models = np.stack([labels.fit_folds(inputs, _PROBE_C / hidden_size) for inputs in pooled_states], 1)
    probes = np.stack(np.split(models[:, :, :-1], 2, axis=2), 1)
    # A projection has no bias, so the held-out ones are shifted to the offset of the final probes.
    offsets = models[:, :, -1] - models[-1, :, -1]
    features: list[FloatArray] = []
    for answer in answers:
        projections = np.hstack([*np.einsum("tph,kph->ktp", answer.load_states(), probes[answer.fold])])
        projections[:, :NUM_PROBES] += offsets[answer.fold]
        for span in answer.spans:
            features.append(
                compute_span_features(lexical_features[len(features)], projections[span.token_slice])
            )
    return probes[-1], np.array(features)


def _fit_answer_calibrator(pairs: Sequence[tuple[LabelledAnswer, FloatArray]]) -> list[float]:
    """From answers with their span scores. The penalty pulls toward the product of the scores."""
    signs = np.array([-1 if answer.is_supported else 1 for answer, _ in pairs])

    def compute_loss(parameters: FloatArray) -> float:
        log_odds = [compute_answer_log_odds(parameters.tolist(), scores.tolist()) for _, scores in pairs]
        return float(np.logaddexp(0, signs * log_odds).sum() + _CALIBRATOR_PENALTY * parameters @ parameters)

    return list(minimize(compute_loss, np.zeros(2), bounds=[(-1, 1), (-3, 3)]).x)


def _find_common_stems(answers: Sequence[LabelledAnswer]) -> list[int]:
    """By the number of clusters whose answers or sources have the stem."""
    stems_by_cluster: dict[int, set[str]] = {}
    for answer in answers:
        stems = stems_by_cluster.setdefault(answer.cluster_id, set())
        stems.update(answer.vocabulary.stem_counts, *(extract_stems(span.text) for span in answer.spans))
    counts = Counter(stem for stems in stems_by_cluster.values() for stem in sorted(stems) if stem.isalpha())
    return sorted(hash_stem(stem) for stem, _ in counts.most_common(_NUM_COMMON_STEMS))


def _compute_domain_limits(answers: Sequence[LabelledAnswer], is_representative: bool) -> DomainLimits:
    return DomainLimits(
        max_source_words=2 * max(answer.vocabulary.word_count for answer in answers),
        min_common_fraction=_MIN_COMMON_FRACTION,
        allows_prose=is_representative and has_both_classes(answers, is_json=False),
        allows_json=is_representative and has_both_classes(answers, is_json=True),
    )
