"""Context-aware decoding (Shi et al. 2023; adaptive, Wang et al. 2024): amplify the context's effect."""

from torch import Tensor

from sharpserve.decoding.base import (
    LogitsContext,
    Method,
    MethodRequirements,
    ModelInfo,
    SearchGrid,
    Strength,
)
from sharpserve.decoding.ops.divergence import compute_js_divergence


class Context(Method):
    method: str = "context"
    alpha: Strength | None = None  # None uses the divergence between the two distributions at each position.

    @classmethod
    def get_search_grid(cls, model: ModelInfo) -> SearchGrid:
        return {"alpha": [0.25, 0.5, 1.0]}

    @property
    def requires_contrast_prompt(self) -> bool:
        return True

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return MethodRequirements(contrast_layers=(model.num_layers,))

    def process_logits(self, batch: LogitsContext) -> Tensor:
        contrast_logits = batch.lm_head.compute_logits(batch.contrast_hidden_states[:, 0])
        alpha: Tensor | float | None = self.alpha
        if alpha is None:
            alpha = compute_js_divergence(batch.raw_logits.softmax(1), contrast_logits.softmax(1))[:, None]
        return (1 + alpha) * batch.logits - alpha * contrast_logits
