"""Negative-direction aware decoding (Qiu et al. 2026): contrast with a pass without retrieval heads."""

import math
from typing import Any

import torch
from pydantic import Field, StrictBool, StrictInt, ValidationInfo, field_validator
from torch import Tensor

from sharpserve.decoding.base import (
    LogitsContext,
    MethodRequirements,
    ModelInfo,
    RowSelection,
    SearchGrid,
    check_range,
)
from sharpserve.decoding.intervention import HeadIntervention
from sharpserve.decoding.ops.alignment import compute_alignment
from sharpserve.decoding.ops.evolution import EvolutionMethod
from sharpserve.decoding.ops.head_mask import (
    HeadSelection,
    get_head_scores,
    get_maskable_layers,
    select_masked_heads,
)


class Ndad(EvolutionMethod):
    method: str = "ndad"
    masked_layers: StrictInt = Field(ge=1)
    masked_heads: StrictInt = Field(ge=1)
    heads: tuple[tuple[StrictInt, StrictInt], ...] | None = Field(None, min_length=1)
    selection: HeadSelection = "importance"
    mask_seed: StrictInt = 0
    global_weight: StrictBool = True
    local_weight: StrictBool = True
    masked_only: StrictBool = False

    @classmethod
    def get_unsupported_reason(cls, model: ModelInfo) -> str | None:
        return (
            None if get_maskable_layers(model) else "this model has no attention heads below its last layer"
        )

    @classmethod
    def get_model_defaults(cls, model: ModelInfo) -> dict[str, Any]:
        return {
            "masked_layers": math.ceil(len(model.attention_layers) / 3),
            "masked_heads": math.ceil(model.num_heads / 4),
        }

    @classmethod
    def get_search_grid(cls, model: ModelInfo) -> SearchGrid:
        # Each further mask would cost two more prefills of every prompt: a fifth of the whole search.
        return {"alpha": [2.0, 1.0, 4.0]}

    @field_validator("masked_layers", "masked_heads")
    @classmethod
    def _validate_count(cls, count: int, info: ValidationInfo) -> int:
        if model := info.context:
            is_layer_count = info.field_name == "masked_layers"
            check_range(count, 1, len(get_maskable_layers(model)) if is_layer_count else model.num_heads)
        return count

    @field_validator("heads")
    @classmethod
    def _validate_heads(cls, pairs: Any, info: ValidationInfo) -> Any:
        if (model := info.context) and pairs:
            max_layer, max_head = model.num_layers - 1, model.num_heads - 1
            if not all(0 <= layer <= max_layer and 0 <= head <= max_head for layer, head in pairs):
                raise ValueError(f"must be [layer, head] pairs from [0, 0] to [{max_layer}, {max_head}]")
            if any(layer in model.recurrent_layers for layer, _ in pairs):
                raise ValueError(f"must be in this model's attention layers, {model.attention_layers}")
        return pairs

    @property
    def max_candidates(self) -> int | None:
        return None if self.masked_only else self.top

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        if not (self.heads or get_head_scores(model.profile_tensors)):
            return MethodRequirements(awaits_head_scores=True)
        pairs = self.heads or select_masked_heads(
            model, self.masked_layers, self.masked_heads, self.selection, self.mask_seed
        )
        gates = torch.ones(model.num_layers, model.num_heads)
        gates[torch.tensor(pairs).unbind(1)] = 0
        mask = HeadIntervention(gates)
        if self.masked_only:
            return MethodRequirements(contrast_intervention=mask, contrast_layers=(model.num_layers,))
        layers = tuple(range(1, model.num_layers))
        return MethodRequirements(
            self.lens,
            layers,
            contrast_intervention=mask,
            contrast_layers=layers,
            num_logits_passes=self.steps,
            uses_cosines=self.global_weight,
        )

    def process_logits(self, batch: LogitsContext) -> Tensor:
        if self.masked_only:
            processor_offsets = batch.logits - batch.raw_logits
            return batch.lm_head.compute_logits(batch.contrast_hidden_states[:, 0]) + processor_offsets
        return super().process_logits(batch)

    def compute_layer_weights(
        self, batch: LogitsContext, rows: RowSelection, tokens: Tensor, is_allowed: Tensor
    ) -> Tensor:
        lm_head, (indices, row_mask) = batch.lm_head, rows
        masked_states = batch.contrast_hidden_states[indices]
        masked_logits = lm_head.compute_logits(masked_states, row_mask)
        weights = masked_logits.new_ones(*masked_logits.shape[:2], tokens.shape[1])
        if self.global_weight:
            cosines = lm_head.compute_cosines(
                batch.hidden_states[indices], masked_states, masked_logits, row_mask
            )
            weights *= (1 + cosines[:, :, None]) / 2
        if self.local_weight:
            raw_logits = batch.raw_logits[indices]
            weights *= compute_alignment(lm_head, masked_logits, raw_logits, tokens, ~is_allowed, row_mask)
        return weights
