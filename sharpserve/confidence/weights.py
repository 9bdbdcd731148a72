"""The detector's linear models, and their keys in a profile."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

# These keys are stored on disk. If one changed, every stored detector would load as unfitted.
_PROFILE_KEYS = {
    "probe": "detector_probe",
    "classifier": "detector_judge",
    "ranker": "detector_ranker",
    "selection_calibrator": "detector_winner",
    "domain_classifier": "detector_familiarity",
    "locator": "detector_locator",
    "max_fork_score": "detector_max_fork_score",
}
FITTED_ON_PASSAGES_KEY = "detector_fitted_on_passages"  # Absent means false.


class DetectorWeights(NamedTuple):
    """Each linear model is a vector of coefficients, followed by the bias."""

    probe: Tensor  # Pooled hidden states -> one more scalar feature.
    classifier: Tensor  # Scalar features -> log-odds that the answer is correct.
    ranker: Tensor  # Scalar and relative features -> rank score among the candidates.
    selection_calibrator: Tensor  # Log-odds and rank score -> log-odds, corrected for selection bias.
    domain_classifier: Tensor  # The prompt's last hidden state -> log-odds that the prompt is in domain.
    # A token's features -> log-odds that it states the fact. Without it, there are fewer scalar features.
    locator: Tensor | None = None
    max_fork_score: Tensor | None = None  # `rerank` gained only on answers that scored lower.

    @classmethod
    def from_profile_tensors(cls, tensors: Mapping[str, Tensor]) -> Self | None:
        """Returns None if the profile has no fitted detector."""
        values = {field: tensors[key] for field, key in _PROFILE_KEYS.items() if key in tensors}
        return cls(**values) if values.keys() >= _PROFILE_KEYS.keys() - cls._field_defaults.keys() else None

    def to_profile_tensors(self) -> dict[str, Tensor]:
        return {_PROFILE_KEYS[field]: value for field, value in self._asdict().items() if value is not None}


def apply_linear(weights: Tensor, *inputs: Tensor) -> Tensor:
    """One value for each row of `inputs`, which are concatenated as columns."""
    return torch.column_stack(inputs) @ weights[:-1] + weights[-1]
