"""Self logits evolution decoding (Zhang et al. 2024): extrapolate the trend from early layers to the last."""

import torch
from torch import Tensor

from sharpserve.decoding.base import LogitsContext, MethodRequirements, ModelInfo, RowSelection, SearchGrid
from sharpserve.decoding.ops.alignment import compute_alignment
from sharpserve.decoding.ops.evolution import EvolutionMethod, StepCount


class Sled(EvolutionMethod):
    method: str = "sled"
    steps: StepCount = 10

    @classmethod
    def get_search_grid(cls, model: ModelInfo) -> SearchGrid:
        return {"alpha": [2.0, 0.5, 0.1]}

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return MethodRequirements(self.lens, tuple(range(model.num_layers)), num_logits_passes=self.steps)

    def compute_layer_weights(
        self, batch: LogitsContext, rows: RowSelection, tokens: Tensor, is_allowed: Tensor
    ) -> Tensor:
        layer_logits = batch.lm_head.compute_logits(batch.hidden_states[rows.indices], rows.mask)
        logits, is_kept = batch.raw_logits[rows.indices], torch.ones_like(is_allowed)
        return compute_alignment(batch.lm_head, layer_logits, logits, tokens, is_kept, rows.mask)
