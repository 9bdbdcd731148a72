"""Stores the hidden states of generated tokens by KV slot, for the entropy vector of the next turn."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.decoding.base import Lens
from sharpserve.engine.backends.batch import TokenChunk, compute_slots
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.execution.entropy_tracker import EntropyTracker
from sharpserve.engine.model.lm_head import LMHead
from sharpserve.engine.scheduling.token_sequence import TokenSequence
from sharpserve.engine.transfers import select_rows, upload


class OutputStateStore:
    """It has a row for each KV slot, so one copy per step serves all sequences."""

    def __init__(self, page_count: int, lm_head: LMHead, device: torch.device) -> None:
        self._lm_head = lm_head
        self._states = torch.empty(
            page_count * PAGE_TOKENS, lm_head.hidden_size, dtype=lm_head.input_dtype, device=device
        )

    def write_states(self, chunks: Iterable[tuple[EntropyTracker, TokenChunk]], states: HiddenStates) -> None:
        targets: dict[tuple[int, Lens], list[int]] = defaultdict(list)  # Rows and their slots, alternating.
        for tracker, chunk in chunks:
            start = chunk.start
            for position in range(max(start, tracker.length), start + len(chunk.tokens)):
                slot = compute_slots(chunk.pages, position)
                targets[tracker.layer, tracker.lens] += chunk.first_row + position - start, slot
        for (layer, lens), pairs in targets.items():
            rows, slots = upload(pairs, self._states.device).view(-1, 2).unbind(1)
            hidden_states = states.all_rows[layer].index_select(0, rows)[:, None]
            hidden_states = self._lm_head.apply_lens(hidden_states, (layer,), lens)[:, 0]
            self._states.index_copy_(0, slots, hidden_states.to(self._states.dtype))

    def move_to_cache(self, tracker: EntropyTracker, token_sequence: TokenSequence) -> None:
        """Call it before `token_sequence` releases its pages."""
        start, stop = tracker.length, token_sequence.num_computed_tokens
        if tracker.vector is not None and tracker.computes_all_later_positions and start < stop:
            slots = compute_slots(token_sequence.pages, np.arange(start, stop))
            tracker.cache_output_states(select_rows(self._states, slots))
