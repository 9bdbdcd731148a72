"""DoLa (Chuang et al. 2024): prefer tokens that gain probability between an early layer and the last."""

import math
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Discriminator, Field, Tag

from sharpserve.decoding.base import LayerIndex, LogitsContext, MethodRequirements, ModelInfo, SearchGrid
from sharpserve.decoding.ops.candidates import Penalties, RescoringMethod
from sharpserve.decoding.ops.divergence import compute_js_divergence
from sharpserve.decoding.ops.top_k import find_top_k

# With the discriminator, a validation error describes only the form that was given.
_EarlyLayers = Annotated[
    Annotated[Literal["low", "high"], Tag("half")]
    | Annotated[tuple[LayerIndex, ...], Field(min_length=1), Tag("list")],
    Discriminator(lambda value: "half" if isinstance(value, str) else "list"),
]


class Dola(RescoringMethod):
    method: str = "dola"
    layers: _EarlyLayers = "low"

    @classmethod
    def get_search_grid(cls, model: ModelInfo) -> SearchGrid:
        return {"layers": ["low", "high"]}

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return replace(super().get_requirements(model), layers=self._resolve_layers(model))

    def _resolve_layers(self, model: ModelInfo) -> tuple[int, ...]:
        middle = model.num_layers // 2
        if self.layers == "high":
            return tuple(range(middle, model.num_layers, 2))
        if self.layers == "low":
            # With tied embeddings, hidden state 0 only predicts its own input token.
            return tuple(range(2 if model.tied_embeddings else 0, middle, 2)) or (middle,)
        return tuple(sorted({layer % (model.num_layers + 1) for layer in self.layers}))

    def compute_penalties(self, batch: LogitsContext) -> Penalties:
        early_logits = torch.zeros_like(batch.logits)  # A row with one candidate needs no projection.
        first, second = find_top_k(batch.logits, 2)[0].unbind(1)
        for rows in batch.split_rows(batch.select_rows(second >= first + math.log(self.relative_top))):
            logits = batch.lm_head.compute_logits(batch.hidden_states[rows.indices], rows.mask)
            final_probabilities = batch.raw_logits[rows.indices, None].softmax(2)
            layer_indices = compute_js_divergence(final_probabilities, logits.softmax(2)).argmax(1)
            selected = logits[torch.arange(len(logits), device=logits.device), layer_indices]
            early_logits[rows.indices] = rows.zero_excluded(selected)
        # Logits differ from log-probabilities by a constant per row, which the candidates' softmax cancels.
        return super().compute_penalties(batch)._replace(dense=early_logits)
