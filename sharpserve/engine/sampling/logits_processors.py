"""The grammar, `logit_bias`, the penalties and `min_tokens`, applied in that order to a batch of logits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sharpserve.engine.sampling.state import SamplingState, SamplingTables
from sharpserve.engine.transfers import upload


def apply_logits_processors(
    logits: Tensor, states: Mapping[int, SamplingState], tables: SamplingTables
) -> dict[int, Exception]:
    """Modifies `logits` in place. `states` and the returned grammar errors are keyed by row."""
    errors = {}
    for row, state in states.items():
        if state.grammar:
            try:
                state.grammar.apply_token_bitmask(logits[row])
            except Exception as error:
                errors[row] = error
    tables.adjustments.adjust_logits(logits, [(row, state.slot) for row, state in states.items()])
    if entries := [(row, token) for row, state in states.items() for token in state.masked_stop_tokens]:
        _mask_stop_tokens(logits, *upload(entries, logits.device).unbind(1))
    return errors


def _mask_stop_tokens(logits: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """Skips a row whose grammar allows only stop tokens."""
    values = logits[rows, tokens]
    logits[rows, tokens] = torch.full_like(values, -torch.inf)
    logits[rows, tokens] = values.where(logits.amax(1)[rows] == -torch.inf, -torch.inf)
