"""A sequence's draft, the proposals for its next token, and the measured acceptance of such proposals."""

import copy
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharpserve.engine.sampling.reference import SampleFunction, draw_seed
from sharpserve.engine.sampling.state import TEMPERATURE, SamplingState
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.speculation.estimates import MovingAverage

_PROBABILITY_BINS = 8
_PRIOR_WEIGHT = 4  # In samples.
_MODEL_PRIOR = 0.75


class Proposal(NamedTuple):
    token: int
    acceptance: MovingAverage  # Of similar proposals, given that the earlier draft tokens are accepted.


class AcceptanceRates:
    """Classes of proposals. Greedy and sampled requests have separate ones."""

    def __init__(self) -> None:
        self._rates: dict[tuple[object, ...], MovingAverage] = {}

    def get_rate(self, key: tuple[object, ...], prior: float) -> MovingAverage:
        if key not in self._rates:
            self._rates[key] = MovingAverage(prior, _PRIOR_WEIGHT)
        return self._rates[key]


class Draft:
    """One sequence's draft tokens in the current step."""

    def __init__(
        self, sequence: Sequence, sampling: SamplingState, max_count: int, rates: AcceptanceRates
    ) -> None:
        self.sequence, self.max_count = sequence, max_count
        self.rows_per_token = len(sequence.token_sequences)
        self.tokens: list[int] = []
        self.probability = 1.0  # That all of `tokens` are accepted.
        self.can_use_model = False
        self._sampling, self._rates, self._start = sampling, rates, len(sequence.tokens)
        # In the state that the target's generator will have if all of `tokens` are accepted.
        self._generator = sampling.generator if sampling.is_greedy else copy.copy(sampling.generator)
        # By position. Verification measures the unused proposals too, and one position past `tokens`.
        self._proposals: dict[int, list[Proposal]] = defaultdict(list)
        self._ngram_tokens: list[int | None] = []  # By position.
        self._find_ngram_proposal()

    @property
    def num_sampled_tokens(self) -> int:
        """The number of tokens that the target has sampled in this step."""
        return len(self.sequence.tokens) - self._start

    def append_token(self, proposal: Proposal) -> None:
        self.tokens.append(proposal.token)
        self.probability *= proposal.acceptance.value
        if not self._sampling.is_greedy:
            draw_seed(self._generator)
        self._find_ngram_proposal()

    def sample_model_proposal(self, logits: Tensor, sample_tokens: SampleFunction) -> Proposal:
        """`logits` are the draft model's. It samples with the parameters and the seed of the target."""
        token, parameters = int(logits.numpy().argmax()), self._sampling.parameters
        if not self._sampling.is_greedy:
            rows, generators = logits[None], [copy.copy(self._generator)]
            token = int(
                sample_tokens(rows, rows.new_zeros(1, dtype=torch.long), parameters[None], generators)
            )
            logits = logits / parameters[TEMPERATURE]
        probability = np.nan_to_num(float(logits.softmax(0)[token]))
        bin_index = min(int(probability * _PROBABILITY_BINS), _PROBABILITY_BINS - 1)
        matches_ngram = self.ngram_proposal and self.ngram_proposal.token == token
        prior = (bin_index + 1) / (_PROBABILITY_BINS + 0.5)
        proposal = Proposal(token, self._get_rate(prior, "probability", bin_index, matches_ngram))
        self._proposals[len(self.tokens)] += [proposal, Proposal(token, self.model_acceptance)]
        return proposal

    def record_acceptance(self) -> int:
        """Call it after the step. Returns the number of accepted tokens that no n-gram match proposed."""
        sampled_tokens = self.sequence.tokens[self._start :]
        for index, token in enumerate(sampled_tokens):
            for proposal in self._proposals[index]:
                proposal.acceptance.add_sample(proposal.token == token)
        pairs = zip(sampled_tokens[:-1], self._ngram_tokens, strict=False)
        return sum(token != ngram_token for token, ngram_token in pairs)

    def _find_ngram_proposal(self) -> None:
        size, token = self.sequence.ngram_proposer.find_next_token(self.tokens)
        self._ngram_tokens.append(token)
        self.ngram_proposal = None
        if token is not None:
            self.ngram_proposal = Proposal(token, self._get_rate(size / (size + 3), "ngram", size))
            self._proposals[len(self.tokens)].append(self.ngram_proposal)
        # What to expect from the draft model before it runs. It does better in text that repeats itself.
        self.model_acceptance = self._get_rate(_MODEL_PRIOR, "model", size)

    def _get_rate(self, prior: float, *key: object) -> MovingAverage:
        return self._rates.get_rate((self._sampling.is_greedy, *key), prior)
