"""Rewinds a span that the sources don't support, and replaces it with the best of several candidates."""

from typing import Annotated, Any

from pydantic import Field, StrictFloat, StrictInt

from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.decoding.base import ForkConfig, MethodRequirements, ModelInfo
from sharpserve.decoding.methods.plain import Plain


class Grounded(Plain):
    method: str = "grounded"
    min_score: Annotated[StrictFloat, Field(ge=0, le=1)] = 0.5  # A span with a lower score is rewound.
    candidates: StrictInt = Field(4, ge=0, le=16)  # With 0, the answer ends before such a span.

    @classmethod
    def get_unsupported_reason(cls, model: ModelInfo) -> str | None:
        if GroundingDetector(model.num_layers, model.profile_tensors).is_fitted:
            return None
        return "no grounding detector has been fitted for this model. Run `sharpserve calibrate MODEL` first"

    @classmethod
    def get_model_defaults(cls, model: ModelInfo) -> dict[str, Any]:
        return {"min_score": GroundingDetector(model.num_layers, model.profile_tensors).span_threshold}

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return MethodRequirements(fork_config=ForkConfig(self.candidates + 1, is_per_span=True))
