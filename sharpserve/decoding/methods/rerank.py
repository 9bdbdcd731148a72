"""Forks a finished output where its fact is uncertain, and returns the detector's best candidate."""

from pydantic import Field, StrictInt

from sharpserve.confidence.answer_scores import Detector
from sharpserve.confidence.selection import ForkPlan, plan_forks
from sharpserve.confidence.trace import GenerationTrace
from sharpserve.confidence.weights import DetectorWeights
from sharpserve.decoding.base import ForkConfig, Fraction, MethodRequirements, ModelInfo
from sharpserve.decoding.methods.plain import Plain


class Rerank(Plain):
    method: str = "rerank"
    branches: StrictInt = Field(4, ge=2, le=16)
    branch_below: Fraction = 0.5  # A token is uncertain if its probability is at most this.
    # An alternative is decoded only if it is at least this likely to be the fact.
    min_probability: Fraction = 0.005

    @classmethod
    def get_unsupported_reason(cls, model: ModelInfo) -> str | None:
        if DetectorWeights.from_profile_tensors(model.profile_tensors):
            return None
        return (
            "no confidence detector has been fitted for this model. "
            "Run `sharpserve calibrate MODEL --detector-data triviaqa` first"
        )

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return MethodRequirements(fork_config=ForkConfig(self.branches))

    def plan_forks(self, base: GenerationTrace, detector: Detector) -> ForkPlan:
        if not detector.can_improve_answer(base):
            return ForkPlan({})
        return plan_forks(detector.extract_features(base), self.branch_below)
