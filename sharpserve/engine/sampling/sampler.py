"""Samples the next token of a batch of rows on their device, without synchronizing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharpserve.decoding.ops.top_k import find_top_k
from sharpserve.engine.sampling.reference import SampleFunction
from sharpserve.engine.sampling.state import TEMPERATURE, SamplingState, SamplingTables
from sharpserve.engine.transfers import select_rows, upload


class SamplerOutput(NamedTuple):
    """Each tensor has a row for each row of logits. The last three are None unless a row needs them."""

    tokens: Tensor
    max_logits: Tensor
    is_changed: Tensor  # The method changed the argmax.
    logprobs: Tensor | None = None
    top_logprobs: Tensor | None = None
    top_tokens: Tensor | None = None


class Sampler:
    def __init__(self, tables: SamplingTables, sample_tokens: SampleFunction) -> None:
        self._tables, self._sample_tokens = tables, sample_tokens

    def sample(
        self,
        logits: Tensor,
        input_logits: Tensor,
        states: Sequence[SamplingState],
        forced_tokens: Mapping[int, int],
        min_top_count: int = 0,
    ) -> SamplerOutput:
        """`input_logits` are the method's input. `forced_tokens` has the rows that score a prompt."""
        device, slots = logits.device, [state.slot for state in states]
        tokens = argmax = _compute_argmax(logits)
        is_changed = argmax != (argmax if input_logits is logits else _compute_argmax(input_logits))
        parameters = self._tables.parameters[slots]
        if forced_tokens:
            parameters[list(forced_tokens), TEMPERATURE] = 0
        if parameters[:, TEMPERATURE].any():
            tokens = self._sample_tokens(logits, argmax, parameters, [state.generator for state in states])
        if forced_tokens:
            tokens = tokens.index_copy(
                0, *upload([list(forced_tokens), list(forced_tokens.values())], device)
            )
        output = SamplerOutput(tokens, logits.gather(1, argmax[:, None])[:, 0], is_changed)

        top_counts = [state.num_top_logprobs for state in states if state.num_top_logprobs is not None]
        if top_counts or min_top_count or forced_tokens:
            logprobs = logits.log_softmax(1)
            top_logprobs, top_tokens = find_top_k(logprobs, max(1, min_top_count, *top_counts))
            output = output._replace(
                logprobs=logprobs.gather(1, tokens[:, None])[:, 0],
                top_logprobs=top_logprobs,
                top_tokens=top_tokens,
            )

        if forced_tokens:  # A sequence has at most one row that isn't forced.
            rows = [row for row in range(len(states)) if row not in forced_tokens]
            tokens, slots = select_rows(tokens, rows), [slots[row] for row in rows]
        self._tables.last_tokens.index_copy_(0, upload(slots, device), tokens)
        return output


def _compute_argmax(logits: Tensor) -> Tensor:
    """On the CPU, NumPy's argmax is vectorized and torch's is not."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
