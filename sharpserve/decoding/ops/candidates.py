"""Selects candidate tokens, and redistributes probability mass only among them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharpserve.decoding.base import Fraction, Lens, LogitsContext, Method, MethodRequirements, ModelInfo

_ALL = slice(None)


class Candidates(NamedTuple):
    """A submatrix of a [rows, vocab_size] tensor, and a mask of the candidates in it.

    On a GPU it may be the full tensor, since a data-dependent shape would synchronize the host.
    """

    rows: Tensor | slice
    tokens: Tensor | slice
    mask: Tensor

    def gather_values(self, values: Tensor) -> Tensor:
        return values[self.rows, self.tokens]


class Penalties(NamedTuple):
    """What is subtracted from the candidates' logits: `dense`, and `weight` times each row's vector."""

    dense: Tensor | None = None  # [rows, vocab_size]
    vectors: Sequence[Tensor] = ()
    weight: float = 0.0


class RescoringMethod(Method):
    """A subclass adds its requirements and penalties to those of `super()`, so subclasses can be combined."""

    relative_top: Fraction = 0.1
    lens: Lens = "normed"

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return MethodRequirements(lens=self.lens)

    def process_logits(self, batch: LogitsContext) -> Tensor:
        return batch.lm_head.rescore_candidates(
            batch.logits, self.relative_top, self.compute_penalties(batch)
        )

    def compute_penalties(self, batch: LogitsContext) -> Penalties:
        return Penalties()


def rescore_candidates(logits: Tensor, relative_top: float, penalties: Penalties) -> Tensor:
    """New logits, in which the candidates' total mass is distributed by their penalized logits."""
    if (candidates := find_candidates(logits, relative_top)) is None:
        return logits
    scores = candidates.gather_values(logits)
    if penalties.dense is not None:
        scores = scores - candidates.gather_values(penalties.dense)
    if penalties.vectors:
        entries = torch.stack([vector[candidates.tokens] for vector in penalties.vectors])
        scores = scores - penalties.weight * entries
    return redistribute_mass(logits, candidates, scores)


def find_candidates(logits: Tensor, relative_top: float) -> Candidates | None:
    """The tokens of all rows whose probability is at least `relative_top` times their row's highest.

    Returns None if every row is known to have a single candidate.
    """
    threshold = logits.amax(1, keepdim=True) + math.log(relative_top)
    if not logits.is_cpu:
        return Candidates(_ALL, _ALL, logits >= threshold)
    mask = logits.numpy() >= threshold.numpy()  # numpy is several times faster here.
    tokens = np.flatnonzero(mask.any(0))
    mask = mask.take(tokens, 1)
    if mask.sum(1).max() <= 1:
        return None
    return Candidates(_ALL, torch.from_numpy(tokens), torch.from_numpy(mask))


def redistribute_mass(logits: Tensor, candidates: Candidates, scores: Tensor) -> Tensor:
    """New logits, in which the total mass of each row's candidates is distributed as softmax(scores)."""
    old, mask = candidates.gather_values(logits), candidates.mask
    old_logprobs, new_logprobs = (values.where(mask, -torch.inf).log_softmax(1) for values in (old, scores))
    result = logits.clone()
    result[candidates.rows, candidates.tokens] = (new_logprobs - old_logprobs + old).where(mask, old)
    return result
