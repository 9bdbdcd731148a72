"""The detector: the probability that an answer is correct, and whether that probability is calibrated."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sharpserve.confidence.answer_tokens import (
    get_locator_directions,
    select_locator_layer,
)
from sharpserve.confidence.features import AnswerFeatures
from sharpserve.confidence.selection import select_by_rank_score, select_by_token_score, truncate_candidates
from sharpserve.confidence.trace import MAX_SCORED_TOKENS, GenerationTrace
from sharpserve.confidence.weights import FITTED_ON_PASSAGES_KEY, DetectorWeights

# The columns of a token's projections.
_PROBE, _DOMAIN, _LOCATOR = slice(0, 3), 3, slice(4, 6)
# Without a locator, `rerank` forks at phrasing in a longer answer, and gains nothing.
_MAX_UNLOCATED_TOKENS = 12


class Confidence(NamedTuple):
    score: float
    calibrated: bool
    reason: str = ""  # Why `calibrated` is false.


class Detector:
    def __init__(self, num_layers: int, profile_tensors: Mapping[str, Tensor]) -> None:
        self.layers = tuple(sorted({num_layers * sixths // 6 for sixths in (3, 4, 5, 6)}))
        self._weights = DetectorWeights.from_profile_tensors(profile_tensors)
        self.is_fitted = self._weights is not None
        self.locator = self._weights.locator if self._weights else None
        self._is_fitted_on_passages = bool(profile_tensors.get(FITTED_ON_PASSAGES_KEY, False))
        self._directions: dict[torch.device, Tensor] = {}

    def predict_confidence(self, trace: GenerationTrace) -> Confidence:
        return self.select_candidate([trace])[1]

    def select_candidate(self, candidates: Sequence[GenerationTrace]) -> tuple[int, Confidence]:
        """The index and confidence of the best of distinct `candidates`. The first is the base candidate."""
        if (weights := self._weights) is None or not all(trace.token_stats for trace in candidates):
            index, score = select_by_token_score(candidates)
        else:
            traces = truncate_candidates(candidates, has_locator=self.locator is not None)
            answers = list(map(self.extract_features, traces))
            # The diagonal pairs each pooled sum with its own part of the probe.
            products = [
                item.pool_tokens(self._get_projections(item.trace)[:, _PROBE]).trace() for item in answers
            ]
            index, score = select_by_rank_score(weights, answers, torch.stack(products) + weights.probe[-1])
        return index, self.check_calibration(score, candidates[index])

    def check_calibration(self, score: float, trace: GenerationTrace) -> Confidence:
        if self._weights is None:
            return Confidence(score, False, "the model has no detector")
        if not trace.token_stats:
            return Confidence(score, False, "there is no freely chosen answer")
        return build_confidence(
            score,
            trace,
            is_prompt_in_domain=self._is_in_domain(trace),
            allows_passage=self._is_fitted_on_passages,
        )

    def can_improve_answer(self, trace: GenerationTrace) -> bool:
        """Whether the fit showed a gain from ranking the alternatives to such an answer."""
        if (weights := self._weights) is None or not trace.token_stats or trace.is_refusal:
            return False
        if not self._is_in_domain(trace) or (trace.has_passage and not self._is_fitted_on_passages):
            return False
        if self.locator is None and len(trace.token_stats) > _MAX_UNLOCATED_TOKENS:
            return False
        max_score = weights.max_fork_score
        return max_score is None or self.predict_confidence(trace).score < float(max_score)

    def extract_features(self, trace: GenerationTrace) -> AnswerFeatures:
        return AnswerFeatures(trace, self.locator, self._get_projections(trace)[:, _LOCATOR])

    def project_hidden_states(self, hidden_states: Tensor) -> Tensor:
        """[tokens, layers, hidden_size] -> [tokens, 6], which is all that the detector reads of the states.

        The columns are the dot products with the probe's three parts, the domain classifier and the locator.
        """
        assert self._weights is not None
        device, (_, *shape) = hidden_states.device, hidden_states.shape
        if device not in self._directions:
            directions = torch.zeros(_LOCATOR.stop, *shape)
            directions[_PROBE] = self._weights.probe[:-1].view(-1, *shape)
            directions[_DOMAIN, 0] = self._weights.domain_classifier[:-1]
            if self.locator is not None:
                select_locator_layer(directions)[_LOCATOR] = get_locator_directions(self.locator)
            self._directions[device] = directions.flatten(1).to(device, non_blocking=True)
        return normalize(hidden_states, dim=2).flatten(1) @ self._directions[device].T

    def _get_projections(self, trace: GenerationTrace) -> Tensor:
        return (
            self.project_hidden_states(trace.hidden_states)
            if trace.projections is None
            else trace.projections
        )

    def _is_in_domain(self, trace: GenerationTrace) -> bool:
        assert self._weights is not None
        return bool(self._get_projections(trace)[0, _DOMAIN] + self._weights.domain_classifier[-1] > 0)


def build_confidence(
    score: float, trace: GenerationTrace, *, is_prompt_in_domain: bool, allows_passage: bool
) -> Confidence:
    """A fitted detector's `score` is calibrated only on answers like its training data."""
    # Only short prose is simply correct or incorrect. Code, verse and lists take several lines.
    is_short_prose = len(trace.text.strip().splitlines()) == 1 and "`" not in trace.text
    failures = {
        "the answer declines, so it is neither correct nor incorrect": trace.is_refusal,
        "the answer was cut off before the model ended it": not trace.is_complete,
        "a grammar or the iti method constrained the answer": trace.is_constrained,
        f"the answer is longer than {MAX_SCORED_TOKENS} tokens": len(trace.token_stats) > MAX_SCORED_TOKENS,
        "the answer isn't one line of prose": not is_short_prose,
        "the prompt supplies a passage, and the detector wasn't fitted on passages": (
            trace.has_passage and not allows_passage
        ),
        "the prompt is unlike the questions that the detector was fitted on": not is_prompt_in_domain,
    }
    reason = next((reason for reason, has_failed in failures.items() if has_failed), "")
    return Confidence(score, not reason, reason)
