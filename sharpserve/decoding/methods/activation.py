"""Activation Decoding (Chen et al. 2024): prefer tokens that a few prompt positions activate sharply."""

from dataclasses import replace

from sharpserve.decoding.base import (
    LayerIndex,
    LogitsContext,
    MethodRequirements,
    ModelInfo,
    SearchGrid,
    Strength,
)
from sharpserve.decoding.ops.candidates import Penalties, RescoringMethod


class Activation(RescoringMethod):
    method: str = "activation"
    alpha: Strength = 0.5
    layer: LayerIndex = -1

    @classmethod
    def get_search_grid(cls, model: ModelInfo) -> SearchGrid:
        return {
            "layer": [-1, 7 * model.num_layers // 8, 3 * model.num_layers // 4],
            "alpha": [0.5, 0.25, 1.0],
        }

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return replace(super().get_requirements(model), entropy_layer=self.layer % (model.num_layers + 1))

    def compute_penalties(self, batch: LogitsContext) -> Penalties:
        return super().compute_penalties(batch)._replace(vectors=batch.entropy_vectors, weight=self.alpha)
