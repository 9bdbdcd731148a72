"""Finds the prompt tokens with the highest mean attention weight over some heads, in torch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sharpserve.engine.backends.attention_weights import AttentionRecorder
from sharpserve.engine.transfers import select_rows, upload

NUM_ATTENDED_TOKENS = 8  # Copy heads are sparse, so more tokens don't improve the ranking of citations.

_MAX_BATCH_ELEMENTS = 2**23  # Of one head's gathered keys, or of all heads' weights.


class AttentionQuery(NamedTuple):
    row: int  # In the batch.
    position: int  # In its sequence.
    prompt_length: int
    pages: list[int]  # The queries of one sequence are adjacent, in order, and share this list.


Heads = Sequence[tuple[int, int]]  # (layer, head) pairs. Their layers have no sliding window in effect.
AttendedTokensFunction = Callable[[AttentionRecorder, Heads, Sequence[AttentionQuery]], Tensor]


def find_attended_tokens(
    recorder: AttentionRecorder, heads: Heads, queries: Sequence[AttentionQuery]
) -> Tensor:
    """[queries, NUM_ATTENDED_TOKENS, 2]: positions and weights, highest first. Padding has a weight of 0."""
    head_dim = recorder.inputs[heads[0][0]].queries.shape[2]
    batches = list(_plan_batches(queries, len(heads), head_dim))
    results = [
        _process_batch(recorder, heads, [[queries[index] for index in run] for run in batch])
        for batch in batches
    ]
    order = [index for batch in batches for run in batch for index in run]
    return select_rows(torch.cat(results), np.argsort(order))


def _plan_batches(
    queries: Sequence[AttentionQuery], head_count: int, head_dim: int
) -> Iterator[list[list[int]]]:
    """Batches of [sequences, queries] indices into `queries`. Padding at most doubles the keys."""
    buckets: dict[tuple[int, int], list[list[int]]] = {}
    for _, group in groupby(range(len(queries)), lambda index: id(queries[index].pages)):
        run = list(group)
        buckets.setdefault((len(run), 1 << queries[run[-1]].position.bit_length()), []).append(run)
    for (query_count, max_key_count), runs in buckets.items():
        max_queries = max(1, _MAX_BATCH_ELEMENTS // (max_key_count * head_count))
        batch_size = max(1, min(max_queries // query_count, max_queries * head_count // head_dim))
        for start in range(0, len(runs), batch_size):
            for first in range(0, query_count, max_queries):
                yield [run[first : first + max_queries] for run in runs[start : start + batch_size]]


def _process_batch(recorder: AttentionRecorder, heads: Heads, batch: list[list[AttentionQuery]]) -> Tensor:
    rows = np.array([[query.row for query in run] for run in batch])
    positions = np.array([[query.position for query in run] for run in batch])
    weights = recorder.compute_weights(heads, rows, positions, [run[0].pages for run in batch]).mean(0)
    if (missing_count := NUM_ATTENDED_TOKENS - weights.shape[2]) > 0:
        weights = pad(weights, (0, missing_count))
    prompt_lengths = upload([[[run[0].prompt_length]] for run in batch], weights.device)
    weights *= torch.arange(weights.shape[2], device=weights.device) < prompt_lengths
    top_weights, top_positions = weights.flatten(0, 1).topk(NUM_ATTENDED_TOKENS)
    return torch.stack([top_positions.float(), top_weights], 2)
