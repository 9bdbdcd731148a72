"""Each request's sampling parameters and token counts, in tables that are indexed by the request's slot."""

import random
from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray

from sharpserve.engine.request import EngineRequest
from sharpserve.engine.sampling.token_adjustments import Adjustment, AdjustmentTable

_MIN_TEMPERATURE = 1e-5  # A lower one is greedy, since dividing by it could overflow.
_INITIAL_SLOT_COUNT = 64

# `SamplingTables.parameters` has the columns temperature, top_p, min_p and top_k. Greedy is temperature 0.
TEMPERATURE, TOP_K = 0, 3


class SamplingTables:
    def __init__(self, device: torch.device) -> None:
        self.parameters = np.zeros((_INITIAL_SLOT_COUNT, 4))
        # The next forward pass reads these on the device, before the host has them.
        self.last_tokens = torch.zeros(_INITIAL_SLOT_COUNT, dtype=torch.long, device=device)
        self.adjustments = AdjustmentTable(device)
        self._free_slots = list(reversed(range(_INITIAL_SLOT_COUNT)))

    def allocate_slot(self) -> int:
        if not self._free_slots:
            self.last_tokens = self.last_tokens.repeat(2)
            self._free_slots = list(reversed(range(len(self.parameters), len(self.last_tokens))))
            self.parameters = np.tile(self.parameters, (2, 1))
        return self._free_slots.pop()

    def free_slot(self, slot: int) -> None:
        self.adjustments.clear_slot(slot)
        self._free_slots.append(slot)


class SamplingState:
    """One request's slot, random generator, grammar and token counts."""

    def __init__(self, request: EngineRequest, tables: SamplingTables, eos_token_ids: frozenset[int]) -> None:
        self._params = params = request.sampling
        self._tables = tables
        self.slot = tables.allocate_slot()
        self.grammar = request.grammar
        self.generator = random.Random(
            None if params.seed is None else f"{params.seed}/{request.choice_index}"
        )
        self.is_greedy = params.temperature < _MIN_TEMPERATURE or params.top_k == 1
        temperature = 0 if self.is_greedy else params.temperature
        tables.parameters[self.slot] = temperature, params.top_p, params.min_p, params.top_k
        self.num_top_logprobs = params.logprobs

        self._stop_tokens = list(params.stop_token_ids | eos_token_ids)
        self._output_length = 0
        self._has_penalties = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        )
        self._output_counts: Counter[int] = Counter()
        self._prompt_tokens = frozenset(request.prompt if params.repetition_penalty != 1 else ())
        for token in self._prompt_tokens | params.logit_bias.keys():
            self._update_adjustment(token)

    @property
    def parameters(self) -> NDArray[np.float64]:
        """Its row of `SamplingTables.parameters`."""
        return np.asarray(self._tables.parameters[self.slot])

    @property
    def masked_stop_tokens(self) -> list[int]:
        return self._stop_tokens if self._output_length < self._params.min_tokens else []

    @property
    def has_logits_processors(self) -> bool:
        return bool(self.grammar or self._has_penalties or self._params.logit_bias or self.masked_stop_tokens)

    def accept_token(self, token: int) -> None:
        self._output_length += 1
        if self.grammar:
            self.grammar.advance(token)
        if self._has_penalties:
            self._output_counts[token] += 1
            self._update_adjustment(token)

    def _update_adjustment(self, token: int) -> None:
        params, count = self._params, self._output_counts.get(token, 0)
        is_repeated = count or token in self._prompt_tokens
        # Beyond these bounds the result is the same, but the logits could overflow.
        divisor = min(max(params.repetition_penalty, 1e-4), 1e4) if is_repeated else 1
        penalty = params.presence_penalty + params.frequency_penalty * count if count else 0
        adjustment = Adjustment(token, params.logit_bias.get(token, 0), divisor, penalty)
        self._tables.adjustments.set_entry(self.slot, adjustment)
