"""What the forward passes of one output record for the detector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from sharpserve.confidence.refusals import declines_to_answer

MAX_SCORED_TOKENS = 96  # The detector is not fitted on longer outputs, so later hidden states are not kept.


class TokenStats(NamedTuple):
    """One token's statistics under the raw logits, before any method or logits processor."""

    logprob: float
    entropy: float  # Of the distribution at the token's position.
    contextual_entropy: float  # The token's entry in the entropy vector.

    @property
    def score(self) -> float:
        """From 0 to 1. It is low if `logprob` is low or `entropy` is high."""
        return math.exp(min(self.logprob, -self.entropy))


class ScoredToken(NamedTuple):
    output_index: int
    text: str
    is_in_prompt: bool


@dataclass(frozen=True)
class GenerationTrace:
    """One output, including its stop token if it has one."""

    tokens: list[int]  # The full output.
    text: str  # Without reasoning.
    token_stats: list[TokenStats]  # Of the scored tokens: neither reasoning nor forced by a grammar.
    hidden_states: Tensor  # [at most MAX_SCORED_TOKENS, Detector.layers, hidden_size], of the scored tokens.
    is_complete: bool  # The model ended the output; it was not truncated.
    projections: Tensor | None = None  # From `Detector.project_hidden_states`. `hidden_states` is then empty.
    scored_tokens: Sequence[ScoredToken] = ()  # For the first MAX_SCORED_TOKENS of `token_stats`.
    is_constrained: bool = False  # A grammar forced some tokens, or a method steered the hidden states.
    has_passage: bool = False  # The prompt supplies text on the question. Not set for a long output.

    @cached_property
    def is_refusal(self) -> bool:
        """A longer output isn't checked, since it is never calibrated."""
        return len(self.token_stats) <= MAX_SCORED_TOKENS and declines_to_answer(self.text)

    def truncate(self, length: int) -> "GenerationTrace":
        """What the detector reads of the first `length` output tokens. `text` stays whole."""
        if len(self.tokens) <= length:
            return self
        count = max(1, sum(token.output_index < length for token in self.scored_tokens))
        return replace(
            self,
            tokens=self.tokens[:length],
            token_stats=self.token_stats[:count],
            hidden_states=self.hidden_states[:count],
            is_complete=False,
            projections=None if self.projections is None else self.projections[:count],
            scored_tokens=self.scored_tokens[:count],
        )
