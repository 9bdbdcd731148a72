"""Activation Decoding combined with DoLa (Chen et al. 2024): each subtracts its own penalty from log p."""

from sharpserve.decoding.base import ModelInfo, SearchGrid
from sharpserve.decoding.methods.activation import Activation
from sharpserve.decoding.methods.dola import Dola


class ActivationDola(Activation, Dola):
    method: str = "activation_dola"

    @classmethod
    def get_search_grid(cls, model: ModelInfo) -> SearchGrid:
        return {"layers": ["low", "high"], "alpha": [0.5, 1.0]}
