"""Inference-time intervention (Li et al. 2023): shift the outputs of the heads that encode truthfulness."""

import math
from typing import Any

import torch
from pydantic import Field, StrictInt, ValidationInfo, field_validator

from sharpserve.decoding.base import MethodRequirements, ModelInfo, SearchGrid, Strength, check_range
from sharpserve.decoding.intervention import HeadIntervention
from sharpserve.decoding.methods.plain import Plain

# Keys of the profile's tensors. A shift points from false to true, and is one standard deviation long.
PROBE_ACCURACY_KEY = "iti_probe_accuracy"  # [num_layers, num_heads]. It is -1 in a recurrent layer.
TRUTH_SHIFTS_KEY = "iti_truth_shifts"  # [num_layers, num_heads, head_dim]


class Iti(Plain):
    method: str = "iti"
    alpha: Strength = 15.0
    top_heads: StrictInt = Field(ge=1)

    @classmethod
    def get_unsupported_reason(cls, model: ModelInfo) -> str | None:
        if PROBE_ACCURACY_KEY in model.profile_tensors and TRUTH_SHIFTS_KEY in model.profile_tensors:
            return None
        return "it hasn't been fitted for this model. Run `sharpserve calibrate MODEL --data triviaqa` first"

    @classmethod
    def get_model_defaults(cls, model: ModelInfo) -> dict[str, Any]:
        return {"top_heads": min(48, len(model.attention_layers) * model.num_heads)}

    @classmethod
    def get_search_grid(cls, model: ModelInfo) -> SearchGrid:
        head_count = cls.get_model_defaults(model)["top_heads"]
        return {"top_heads": [head_count, math.ceil(head_count / 3)], "alpha": [15.0, 5.0, 1.5]}

    @field_validator("top_heads")
    @classmethod
    def _validate_count(cls, count: int, info: ValidationInfo) -> int:
        if model := info.context:
            check_range(count, 1, len(model.attention_layers) * model.num_heads)
        return count

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        accuracy = model.profile_tensors[PROBE_ACCURACY_KEY]
        head_indices = accuracy.flatten().argsort(descending=True, stable=True)[: self.top_heads]
        strengths = torch.zeros(accuracy.numel()).index_fill_(0, head_indices, self.alpha).view_as(accuracy)
        shifts = strengths[:, :, None] * model.profile_tensors[TRUTH_SHIFTS_KEY]
        return MethodRequirements(steering_intervention=HeadIntervention(torch.ones_like(strengths), shifts))
