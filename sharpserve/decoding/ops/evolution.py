"""The base of SLED and NDAD: layers define a target distribution, and gradient steps move logits to it."""

from typing import Annotated

import torch
from pydantic import Field, StrictInt
from torch import Tensor

from sharpserve.decoding.base import Lens, LogitsContext, Method, RowSelection, Strength
from sharpserve.decoding.ops.candidates import Candidates, redistribute_mass
from sharpserve.decoding.ops.top_k import find_top_k

StepCount = Annotated[StrictInt, Field(ge=1, le=100)]


class EvolutionMethod(Method):
    alpha: Strength = 2.0
    top: StrictInt = Field(10, ge=1, le=100)
    steps: StepCount = 1
    lens: Lens = "normed"

    @property
    def max_candidates(self) -> int | None:
        return self.top

    def compute_layer_weights(
        self, batch: LogitsContext, rows: RowSelection, tokens: Tensor, is_allowed: Tensor
    ) -> Tensor:
        """Each layer's weight for each candidate of `rows`: [rows, layers, top]."""
        raise NotImplementedError

    def process_logits(self, batch: LogitsContext) -> Tensor:
        top_logits, tokens = find_top_k(batch.logits, self.top)
        is_allowed = top_logits > -torch.inf
        rows = batch.select_rows(~(self._has_fixed_argmax(batch.logits, top_logits) & batch.is_argmax_only))
        if len(rows.indices) == 0:
            return batch.logits

        layer_weights = (
            self.compute_layer_weights(batch, chunk, tokens[chunk.indices], is_allowed[chunk.indices])
            for chunk in batch.split_rows(rows)
        )
        weights = torch.cat([chunk_weights.square().sum(1) for chunk_weights in layer_weights])
        row_tokens, row_is_allowed = tokens[rows.indices], is_allowed[rows.indices]
        weights = rows.zero_excluded(weights) * row_is_allowed
        total = weights.sum(1, keepdim=True)
        scores = self._run_gradient_descent(batch.logits[rows.indices], row_tokens, weights / total)

        candidates = Candidates(rows.indices[:, None], row_tokens, row_is_allowed & (total > 0))
        return redistribute_mass(batch.logits, candidates, scores)

    def _has_fixed_argmax(self, logits: Tensor, top_logits: Tensor) -> Tensor:
        """For each row, whether no target distribution could change its argmax."""
        if self.steps == 1:
            # A logit moves by alpha (target - p). At worst the target is 0 for the argmax and 1 for another.
            p = (top_logits - logits.logsumexp(1, keepdim=True)).exp()
            max_change = self.alpha * (1 - p[:, 1:] + p[:, :1])
        else:
            max_change = torch.full_like(top_logits[:, 1:], self.alpha * (self.steps + 1))
        return (top_logits[:, :1] - top_logits[:, 1:] > max_change).all(1)

    def _run_gradient_descent(self, logits: Tensor, tokens: Tensor, target: Tensor) -> Tensor:
        """Minimizes KL(target || softmax(logits)). Returns the new logits of `tokens`."""
        for step in range(self.steps):
            gradient = logits.softmax(1).scatter_add_(1, tokens, -target)
            logits = logits.sub(gradient, alpha=self.alpha * (1 - step / self.steps))
        return logits.gather(1, tokens)
