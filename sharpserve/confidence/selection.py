"""Selects one of several candidate outputs. Index 0 is the base candidate: the output of plain decoding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sharpserve.confidence.features import AnswerFeatures, compute_relative_features, compute_scalars
from sharpserve.confidence.trace import GenerationTrace
from sharpserve.confidence.weights import DetectorWeights, apply_linear

# Candidates are ranked this many tokens after the last fork. A fact has usually ended by then.
LOOKAHEAD_TOKENS = 8
_MAX_FORK_DISTANCE = 4  # After the most promising position. A later fork would delay the ranking.


class ForkPlan(NamedTuple):
    log_weights: dict[int, float]  # By output index: the log-probability that the fact is there.
    horizon: int | None = None  # The output length to rank at. By default, it follows from the last fork.


def plan_forks(base: AnswerFeatures, max_probability: float) -> ForkPlan:
    """As in a beam search, each earlier token of the fact discounts a position by its probability."""
    trace, log_weights, earlier_logprob = base.trace, dict[int, float](), 0.0
    for token, stats, weight in zip(
        trace.scored_tokens, trace.token_stats, base.answer_probabilities, strict=False
    ):
        if math.exp(stats.logprob) <= max_probability:
            if not base.has_locator:  # The fact could end anywhere, so whole candidates are compared.
                return ForkPlan({token.output_index: 0.0}, len(trace.tokens) * 5 // 4 + 2)
            log_weights[token.output_index] = math.log(weight) + earlier_logprob
        earlier_logprob += float(weight) * stats.logprob
    last_index = max(log_weights, key=log_weights.__getitem__, default=0) + _MAX_FORK_DISTANCE
    return ForkPlan({index: log_weight for index, log_weight in log_weights.items() if index <= last_index})


def find_eligible_candidates(candidates: Sequence[GenerationTrace], horizon: int) -> list[int]:
    """The indices of the base candidate, and of each other one that could replace it."""
    base = candidates[0]

    def is_eligible(trace: GenerationTrace) -> bool:
        if trace.is_refusal or not trace.token_stats:
            return False
        # A short answer is replaced only by one that has ended too. A longer text could list guesses.
        has_ended = trace.is_complete or (not base.is_complete and len(trace.tokens) < horizon)
        return has_ended or len(base.tokens) >= horizon

    return [index for index, trace in enumerate(candidates) if index == 0 or is_eligible(trace)]


def truncate_candidates(candidates: Sequence[GenerationTrace], *, has_locator: bool) -> list[GenerationTrace]:
    """With a locator, alternatives may be unfinished, so candidates are compared up to a common length."""
    base, *alternatives = candidates
    if not (alternatives and has_locator):
        return list(candidates)
    last_fork_index = max(_find_fork_index(base, trace) for trace in alternatives)
    return [trace.truncate(last_fork_index + LOOKAHEAD_TOKENS) for trace in candidates]


def _find_fork_index(base: GenerationTrace, alternative: GenerationTrace) -> int:
    pairs = enumerate(zip(base.tokens, alternative.tokens, strict=False))
    return next((index for index, (token, other_token) in pairs if token != other_token), 0)


def select_by_rank_score(
    weights: DetectorWeights, candidates: Sequence[AnswerFeatures], probe_scores: Tensor
) -> tuple[int, float]:
    """The index of the best candidate, and the probability that it is correct."""
    scalars = compute_scalars(candidates)
    index, log_odds = 0, apply_linear(weights.classifier, scalars, probe_scores)
    if len(candidates) > 1:
        relative_features = compute_relative_features(candidates)
        rank_scores = apply_linear(weights.ranker, scalars, probe_scores, relative_features)
        index = int(rank_scores.argmax())
        log_odds = apply_linear(weights.selection_calibrator, log_odds, rank_scores)
    return index, float(log_odds[index].sigmoid())


def select_by_token_score(candidates: Sequence[GenerationTrace]) -> tuple[int, float]:
    """The uncalibrated fallback: the candidate whose lowest token score is highest, and that score."""
    scores = [min((stats.score for stats in trace.token_stats), default=0.0) for trace in candidates]
    return scores.index(max(scores)), max(scores)
