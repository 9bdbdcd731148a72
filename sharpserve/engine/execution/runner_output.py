"""What the model runner returns to the scheduler and the output processor. All of it is on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharpserve.confidence.grounding.citations import PromptAttention
from sharpserve.confidence.grounding.features import Projection
from sharpserve.confidence.trace import TokenStats
from sharpserve.engine.outputs import Logprobs
from sharpserve.engine.scheduling.sequence import Sequence


class PositionOutput(NamedTuple):
    sequence: Sequence
    token_index: int
    token: int
    is_changed: bool
    logprobs: Logprobs | None
    token_stats: TokenStats | None
    features: NDArray[np.float32] | None  # The detector's projections, or the hidden states behind them.
    activations: list[float] | None
    # Of the token at `token_index` - 1, which this position reads. See `Token.previous_projection`.
    previous_projection: Projection | None = None
    previous_hidden_states: NDArray[np.float32] | None = None
    attention: PromptAttention | None = None
    forks: "list[Fork] | None" = None  # The alternatives to `token`, where the `ForkConfig` asks for them.


class Fork(NamedTuple):
    """The initial state of an alternative candidate."""

    positions: list[PositionOutput]  # Its forced token.
    logprob: float = 0.0  # Of the forced token.
    # The parent's output before it, which a selector adds. It restores state, and causes no events.
    shared_positions: tuple[PositionOutput, ...] = ()


PositionCallback = Callable[[PositionOutput], None]


class ModelRunnerOutput(NamedTuple):
    positions: list[PositionOutput]
    failed: set[Sequence]


class RunnerStats(NamedTuple):
    """The fields of `RequestStats` that the model runner measures."""

    adjustment_seconds: float
    entropy_seconds: float = 0.0
    entropy_positions: int = 0
    entropy_cache_hit: bool | None = None
