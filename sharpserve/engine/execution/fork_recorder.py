"""Builds the forks that replace a sampled token with each of the most probable other ones."""

import numpy as np
from numpy.typing import NDArray

from sharpserve.confidence.trace import MAX_SCORED_TOKENS, TokenStats
from sharpserve.decoding.base import ForkConfig
from sharpserve.engine.execution.runner_output import Fork, PositionOutput
from sharpserve.engine.outputs import FORBIDDEN_LOGPROB


class ForkRecorder:
    def __init__(self, config: ForkConfig) -> None:
        self.num_candidates = config.num_candidates
        self.is_done = False
        self._max_positions = None if config.is_per_span else MAX_SCORED_TOKENS
        self._num_positions = 0

    def record_position(
        self,
        output: PositionOutput,
        top_tokens: NDArray[np.float32],
        top_logprobs: NDArray[np.float32],
        top_token_stats: NDArray[np.float32] | None,
    ) -> PositionOutput:
        """Returns `output` with its `forks`, most probable first. The arrays are indexed by rank."""
        self._num_positions += 1
        self.is_done = self._num_positions == self._max_positions
        forks = []
        for rank in range(min(self.num_candidates, len(top_logprobs))):
            if (token := int(top_tokens[rank])) == output.token or top_logprobs[rank] == -np.inf:
                continue
            logprob = max(float(top_logprobs[rank]), FORBIDDEN_LOGPROB)
            forced = output._replace(
                token=token,
                is_changed=True,
                logprobs=output.logprobs and output.logprobs._replace(logprob=logprob),
                token_stats=None if top_token_stats is None else TokenStats(*top_token_stats[rank].tolist()),
            )
            forks.append(Fork([forced], logprob))
        return output._replace(forks=forks)
