"""The grounding detector's parameters, and their keys in a profile."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from torch import Tensor

# These keys are stored on disk. If one changed, every stored detector would load as unfitted.
_PROFILE_KEYS = {
    "probes": "grounding_probes",
    "span_classifier": "grounding_span_classifier",
    "answer_calibrator": "grounding_answer_calibrator",
    "thresholds": "grounding_thresholds",
    "common_stems": "grounding_common_stems",
    "domain_limits": "grounding_domain_limits",
}


class GroundingWeights(NamedTuple):
    probes: Tensor  # [2, NUM_PROBES, hidden_size]: a token's hidden state in each layer -> its projection.
    span_classifier: Tensor  # Span features -> log-odds that it is supported. The bias is last.
    answer_calibrator: Tensor  # The two parameters of `compute_answer_log_odds`.
    thresholds: Tensor  # For a span and for an answer. A lower score is judged unsupported.
    common_stems: Tensor  # Hashes of the training data's most common word stems. They identify its language.
    domain_limits: Tensor  # The fields of `DomainLimits`.

    @classmethod
    def from_profile_tensors(cls, tensors: Mapping[str, Tensor]) -> Self | None:
        """Returns None if the profile has no grounding detector."""
        if not all(key in tensors for key in _PROFILE_KEYS.values()):
            return None
        return cls(**{field: tensors[key] for field, key in _PROFILE_KEYS.items()})

    def to_profile_tensors(self) -> dict[str, Tensor]:
        return {key: getattr(self, field) for field, key in _PROFILE_KEYS.items()}


class DomainLimits(NamedTuple):
    """The input on which scores are calibrated."""

    max_source_words: float
    min_common_fraction: float  # Of the sources' words.
    allows_prose: bool
    allows_json: bool
