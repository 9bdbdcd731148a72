"""The input of a forward pass: token chunks of many sequences, packed into rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.decoding.intervention import HeadIntervention


def compute_slots(pages: Any, positions: Any) -> Any:
    """Maps a position, or a NumPy array of positions, to KV slots through the page table `pages`."""
    page_table = pages if isinstance(positions, int) else np.asarray(pages)
    return page_table[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


@dataclass(slots=True, eq=False)
class TokenChunk:
    """One sequence's tokens from position `start` on. `ForwardBatch` assigns `first_row`."""

    tokens: list[int]
    start: int
    pages: list[int]
    intervention: HeadIntervention | None = None
    base_chunk: "TokenChunk | None" = None  # The same tokens without the intervention, in the same batch.
    state_slot: int = 0  # In a hybrid model's `StateCache`. Unless `start` is 0, it must have that length.
    rotary_offset: int = 0  # Added to positions in the rotary embedding. See `long_rope`.
    first_row: int = 0

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def fork_layer(self) -> int:
        """Lower layers equal those of `base_chunk`, so a backend may skip them and store no KV for them."""
        if self.base_chunk and self.intervention:
            return min(self.intervention.modified_layers, default=0)
        return 0


class ForwardBatch:
    """Chunks are sorted by `fork_layer`, so the rows that a layer must compute come first.

    A token that is still on the device has a placeholder: -1 - i stands for `sampled_tokens[i]`.
    """

    def __init__(self, chunks: Sequence[TokenChunk], sampled_tokens: Tensor | None = None) -> None:
        has_forks = any(chunk.base_chunk for chunk in chunks)
        self.chunks = sorted(chunks, key=lambda chunk: chunk.fork_layer) if has_forks else list(chunks)
        self._sampled_tokens = sampled_tokens
        self.tokens: list[int] = []
        for chunk in self.chunks:
            chunk.first_row = len(self.tokens)
            self.tokens += chunk.tokens

    def resolve_placeholders(self, tokens: Tensor) -> Tensor:
        """`tokens` is the uploaded `self.tokens`, and is modified in place."""
        if self._sampled_tokens is None:
            return tokens
        sampled = self._sampled_tokens.to(tokens.device).index_select(0, (-1 - tokens).clamp_(min=0))
        return torch.where(tokens < 0, sampled, tokens, out=tokens)
