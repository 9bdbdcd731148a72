"""Downloads a sampling round's tensors from the device, and converts them to a `ModelRunnerOutput`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sharpserve.confidence.trace import TokenStats
from sharpserve.engine.execution.input_batch import LogitsPosition
from sharpserve.engine.execution.runner_output import ModelRunnerOutput, PositionOutput
from sharpserve.engine.failures import log_failure
from sharpserve.engine.outputs import FORBIDDEN_LOGPROB, Logprobs
from sharpserve.engine.scheduling.sequence import Sequence
from sharpserve.engine.transfers import Download


@dataclass
class GroupTensors:
    """The named results for positions that share a method."""

    positions: list[LogitsPosition]
    tensors: dict[str, Tensor]
    rows: dict[str, list[int]] = field(default_factory=dict)  # For each tensor that covers only some rows.


class PendingOutput:
    def __init__(self, groups: list[GroupTensors], failed: set[Sequence]) -> None:
        self._groups, self._failed = groups, failed
        self._download = Download([tensor for group in groups for tensor in group.tensors.values()])

    def wait(self) -> ModelRunnerOutput:
        """Also advances each request's sampling state by its sampled token."""
        arrays = iter(self._download.wait())
        outputs: list[PositionOutput] = []
        for group in self._groups:
            outputs += self._read_group(group, {name: next(arrays) for name in group.tensors})
        return ModelRunnerOutput(outputs, self._failed)

    def _read_group(
        self, group: GroupTensors, arrays: dict[str, NDArray[np.float32]]
    ) -> Iterator[PositionOutput]:
        def index_by_row(name: str, *, as_lists: bool = False) -> dict[int, Any]:
            if name not in arrays:
                return {}
            values = arrays[name].tolist() if as_lists else arrays[name]
            return dict(zip(group.rows[name], values, strict=True))

        tokens, is_changed = arrays["tokens"].astype(int).tolist(), arrays["is_changed"].astype(bool).tolist()
        is_finite = np.isfinite(arrays["max_logits"]).tolist()
        token_stats, activations = (
            index_by_row(name, as_lists=True) for name in ("token_stats", "activations")
        )
        features = index_by_row("hidden_states") | index_by_row("projections")
        top_token_stats = index_by_row("top_token_stats")
        grounding_projections = index_by_row("grounding_projections", as_lists=True)
        grounding_states = index_by_row("grounding_states")
        attention = {
            row: {int(position): weight for position, weight in pairs if weight > 0}
            for row, pairs in index_by_row("prompt_attention", as_lists=True).items()
        }
        for row, (state, token_index, _, _, _, is_sampled) in enumerate(group.positions):
            sequence, sampling = state.sequence, state.sampling
            if sequence.is_finished or sequence in self._failed:
                continue
            if is_sampled and sequence.max_tokens:
                try:
                    if not is_finite[row]:
                        raise FloatingPointError("the logits are not finite")
                    sampling.accept_token(tokens[row])
                except Exception as error:
                    log_failure(error)
                    self._failed.add(sequence)
                    continue
            top_count = sampling.num_top_logprobs if is_sampled else sampling.num_top_logprobs or 0
            output = PositionOutput(
                sequence,
                token_index,
                tokens[row],
                is_changed[row],
                None if top_count is None else _read_logprobs(arrays, row, top_count),
                TokenStats(*token_stats[row]) if row in token_stats else None,
                features.get(row),
                activations.get(row),
                tuple(grounding_projections[row]) if row in grounding_projections else None,
                grounding_states.get(row),
                attention.get(row),
            )
            if (recorder := state.fork_recorder) and is_sampled:
                output = recorder.record_position(
                    output, arrays["top_tokens"][row], arrays["top_logprobs"][row], top_token_stats.get(row)
                )
                state.fork_recorder = None if recorder.is_done else recorder
            yield output


def _read_logprobs(arrays: dict[str, NDArray[np.float32]], row: int, top_count: int) -> Logprobs:
    tokens = arrays["top_tokens"][row, :top_count].astype(int).tolist()
    values = np.maximum(arrays["top_logprobs"][row, :top_count], FORBIDDEN_LOGPROB).tolist()
    logprob = max(float(arrays["logprobs"][row]), FORBIDDEN_LOGPROB)
    return Logprobs(logprob, list(zip(tokens, values, strict=True)))
