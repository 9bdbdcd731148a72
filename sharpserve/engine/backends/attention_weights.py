"""Recomputes some heads' attention weights after a forward pass, from its queries and the cached keys.

The attention kernels never materialize their weights, and this leaves them unchanged.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sharpserve.cache.prefix import PAGE_TOKENS, count_pages
from sharpserve.engine.transfers import upload

_CPU = torch.device("cpu")


def _multiply_keys(queries: Tensor, keys: Tensor) -> Tensor:
    return queries @ keys.flatten(1, 2).mT


class AttentionInputs(NamedTuple):
    """What determines one layer's attention weights."""

    queries: Tensor  # [rows, heads, head_dim], after the rotary embedding.
    keys: Tensor  # A view of the KV cache. By default it is [pages, kv_heads, PAGE_TOKENS, head_dim].
    window: int | None
    scaling: float
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    # From a head's [sequences, queries, head_dim] and [sequences, pages, ...] to [sequences, queries, keys].
    multiply_keys: Callable[[Tensor, Tensor], Tensor] = _multiply_keys


class AttentionRecorder:
    """A backend stores the `inputs` of each of `layers`. They are valid until its next forward pass."""

    def __init__(self, layers: Collection[int] = (), device: torch.device = _CPU) -> None:
        self.layers, self._device = frozenset(layers), device
        self.inputs: dict[int, AttentionInputs] = {}

    def compute_weights(
        self,
        heads: Sequence[tuple[int, int]],
        rows: NDArray[np.int64],
        positions: NDArray[np.int64],
        page_tables: Sequence[list[int]],
    ) -> Tensor:
        """[heads, sequences, queries, keys] on its device, for (layer, head) pairs and keys from position 0.

        `rows` and `positions` are [sequences, queries]: each query's index in the batch and in its sequence.
        """
        device, key_count = self._device, int(positions.max()) + 1
        page_count = count_pages(key_count)
        pages = np.array([(table + table[:1] * page_count)[:page_count] for table in page_tables])
        upload_indices = cache(lambda target: (upload(rows.ravel(), target), upload(pages.ravel(), target)))
        scores = torch.empty(len(heads), *rows.shape, page_count * PAGE_TOKENS, device=device)
        for head_scores, (layer, head) in zip(scores, heads, strict=True):
            inputs = self.inputs[layer]
            row_indices, page_indices = upload_indices(inputs.keys.device)
            kv_head = head * inputs.keys.shape[1] // inputs.queries.shape[1]
            queries = inputs.queries[:, head].index_select(0, row_indices).to(device, torch.float32)
            keys = inputs.keys[:, kv_head].index_select(0, page_indices).to(device, torch.float32)
            queries, keys = queries.view(*rows.shape, -1), keys.view(*pages.shape, *keys.shape[1:])
            torch.mul(inputs.multiply_keys(queries, keys), inputs.scaling, out=head_scores)

        layers = [self.inputs[layer] for layer, _ in heads]
        distances = upload(positions, device)[..., None] - torch.arange(key_count, device=device)
        mask = distances >= 0
        if any(inputs.window for inputs in layers):
            windows = upload([inputs.window or key_count for inputs in layers], device)
            mask = mask & (distances < windows[:, None, None, None])
        # A model has sinks in all of its layers or in none, and one softcap.
        head_sinks = [
            inputs.sinks[head].to(device)
            for inputs, (_, head) in zip(layers, heads, strict=True)
            if inputs.sinks is not None
        ]
        sinks = torch.stack(head_sinks) if head_sinks else None
        return normalize_scores(scores[..., :key_count], mask, layers[0].softcap, sinks)


def normalize_scores(scores: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None) -> Tensor:
    """From [heads, ..., keys] scaled dot products to attention weights, which are 0 where `mask` is False."""
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.where(mask, -torch.inf)
    if sinks is None:
        return scores.softmax(-1)
    # A sink adds to the softmax's denominator, and has no value vector.
    sinks = sinks.float().view(-1, *[1] * (scores.dim() - 1))
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp()
