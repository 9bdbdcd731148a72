"""The detector's input features. Fitting and serving both use these functions."""

import math
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sharpserve.confidence.answer_tokens import FloatArray, predict_answer_tokens
from sharpserve.confidence.trace import MAX_SCORED_TOKENS, GenerationTrace

# A token's weight decays with the fact's entropy before it, because the fact precedes any elaboration.
_WEIGHT_DECAY_NATS = 4.0
_WEIGHT_DECAY_TOKENS = 5.0
_SMOOTHING = 0.05


class AnswerFeatures:
    """A trace's values for each scored token.

    In numpy, whose small operations are several times faster: this runs between engine steps.
    """

    def __init__(
        self, trace: GenerationTrace, locator: Tensor | None, locator_projections: Tensor | None = None
    ) -> None:
        self.trace, self.has_locator = trace, locator is not None
        self.answer_probabilities = predict_answer_tokens(locator, trace, locator_projections)
        logprobs, self._entropies, _ = np.array(trace.token_stats[:MAX_SCORED_TOKENS], np.float32).T
        self.surprisals: FloatArray = -logprobs

    def pool_tokens(self, values: Tensor) -> Tensor:
        """Three weighted sums of `values`: [tokens, any] -> [3, any].

        The first weights the positions that predict the fact's uncertain tokens, the second those that have
        read the fact, and the third is the last position. Pooling is linear, so it commutes with the probe.
        """
        entropies = self.answer_probabilities * self._entropies
        decay = np.exp((entropies - entropies.cumsum()) / _WEIGHT_DECAY_NATS)
        weights = np.zeros((3, len(entropies)), np.float32)
        weights[0] = (entropies + _SMOOTHING * self.answer_probabilities) * decay
        weights[0] /= weights[0].sum()
        read_weights = self._weigh_fact_ends() if self.has_locator else weights[0]
        weights[1, 1:] = read_weights[:-1]
        weights[1:, -1] += read_weights[-1], 1
        return torch.from_numpy(weights) @ values

    def compute_scalars(self) -> list[float]:
        surprisals, entropies = self.surprisals, self._entropies
        count, surprisal, entropy = len(entropies), surprisals.sum(), entropies.sum()
        log_scaled = [surprisal, surprisal / count, surprisals.max(), surprisals[0], surprisals[-1], entropy]
        unscaled = [entropies.max(), entropy / count, entropies[0], entropies[-1], entropies[:12].max()]
        scalars = [*np.log(np.array(log_scaled) + _SMOOTHING), *unscaled, math.log(count)]
        return scalars + self._summarize_fact() if self.has_locator else scalars

    def _weigh_fact_tokens(self) -> FloatArray:
        probabilities = self.answer_probabilities
        decay: FloatArray = np.exp((probabilities - probabilities.cumsum()) / _WEIGHT_DECAY_TOKENS)
        return probabilities * decay

    def _weigh_fact_ends(self) -> FloatArray:
        """A name's last token has the state that shows whether the model recognizes it."""
        weights = self._weigh_fact_tokens()
        weights[:-1] *= 1 - self.answer_probabilities[1:]
        weights /= weights.sum()
        return weights

    def _summarize_fact(self) -> list[float]:
        """The mean, maximum and first uncertainty of the fact's tokens, and how clearly they are located."""
        probabilities = self.answer_probabilities
        weights, relative = self._weigh_fact_tokens(), probabilities / probabilities.max()
        values = [probabilities @ self.surprisals, probabilities.sum()]
        for series in (self.surprisals, self._entropies):
            values += [
                np.average(series, 0, weights),
                (relative * series).max(),
                series[np.argmax(relative >= 0.5)],
            ]
        return [*np.log(np.array(values) + _SMOOTHING), probabilities.max()]


def compute_scalars(candidates: Sequence[AnswerFeatures]) -> Tensor:
    return torch.from_numpy(np.array([answer.compute_scalars() for answer in candidates], np.float32))


def compute_relative_features(candidates: Sequence[AnswerFeatures]) -> Tensor:
    """Word overlap measures self-consistency: candidates that agree are more likely to be correct."""
    words = [set(re.findall(r"\w+", item.trace.text.casefold())) - {"a", "an", "the"} for item in candidates]
    overlaps = torch.tensor([[len(a & b) / max(1, min(len(a), len(b))) for b in words] for a in words])
    overlaps.fill_diagonal_(0)
    probabilities = torch.tensor([-answer.surprisals.sum() for answer in candidates]).softmax(0)
    is_base = torch.arange(len(candidates)) == 0
    return torch.stack([overlaps.amax(1), overlaps @ probabilities, probabilities, is_base], 1)
