"""The engine's events.

A request yields `Activations` and `PromptLogprobs` if it asked for them. Then each of its choices yields
`Token`s and one `Finished`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.grounding.citations import PromptAttention
from sharpserve.confidence.grounding.features import Projection
from sharpserve.confidence.trace import GenerationTrace, TokenStats

FORBIDDEN_LOGPROB = -9999.0

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Logprobs(NamedTuple):
    """A token's log-probability under the method, before temperature, and the top (token, logprob) pairs."""

    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    logprobs: list[Logprobs]  # One for each token of prompt[logprob_start_len:].
    token_stats: list[TokenStats] | None = None  # Likewise, if those tokens are the output to score.
    projections: list[Projection] | None = None  # Likewise, with `grounding`.
    hidden_states: NDArray[np.float32] | None = None  # Likewise, with `return_hidden_states`. Normalized.
    attention: list[PromptAttention] | None = None  # Likewise: each token's `Token.attention`.


@dataclass(frozen=True, slots=True)
class Activations:
    """The target token's logit in layers 1 to L, at each position of prompt[logprob_start_len - 1:]."""

    by_layer: list[list[float]]


class Token(NamedTuple):
    """One sampled token, EOS included."""

    id: int
    text: str  # The text delta. An incomplete character or a prefix of a stop string is buffered.
    logprobs: Logprobs | None
    is_changed: bool  # The method changed the argmax.
    time: float  # On the `time.perf_counter` clock.
    is_stop_token: bool = False  # EOS or one of `stop_token_ids`. Its text is omitted.
    token_stats: TokenStats | None = None
    choice_index: int = 0
    # With `grounding`. A token's hidden states are computed one step after it is sampled, so the first token
    # has None here, and the last token's projection is never reported.
    previous_projection: Projection | None = None
    # With `grounding`, if the model has citation heads. It is that of the position that predicted the token.
    attention: PromptAttention | None = None


@dataclass(slots=True)
class RequestStats:
    completion_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    adjustment_seconds: float = 0.0
    entropy_seconds: float = 0.0
    entropy_positions: int = 0  # The number of positions projected onto the vocabulary.
    entropy_cache_hit: bool | None = None  # None if there was no lookup.


@dataclass(frozen=True, slots=True)
class Finished:
    reason: FinishReason
    stats: RequestStats
    error: str | None = None  # Safe to show to the client.
    confidence: Confidence | None = None
    trace: GenerationTrace | None = None
    # With `return_trace`, under a method that forks: the eligible candidates, the base candidate first.
    candidate_traces: tuple[GenerationTrace, ...] = ()
    choice_index: int = 0
    num_rewinds: int = 0  # The spans that `grounded` rejected.
    refused_score: float | None = None  # If that left no span: the score of the rejected one.
    is_last: bool = True  # The request's final event. It also ends any choice without its own `Finished`.


Event = Activations | PromptLogprobs | Token | Finished
OutputCallback = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """A snapshot of the queue and cache gauges."""

    running: dict[str, int]  # By method.
    waiting: dict[str, int]
    kv_pages_used: int  # Referenced by running requests.
    kv_pages_cached: int  # Unreferenced, but still in the prefix cache.
    kv_pages_total: int
    entropy_cache_bytes: int
    entropy_cache_capacity: int
