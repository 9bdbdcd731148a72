"""The entropy vector: for each token, the entropy of a softmax of its logits over the prompt's positions.

It is computed from three running sums, which avoids a [positions, vocab_size] matrix. With logits a:
max_logit = max a, mass = sum exp(a - max_logit) and moment = sum exp(a - max_logit) (a - max_logit).
"""

from typing import NamedTuple

import torch
from torch import Tensor


class EntropyJob(NamedTuple):
    """Consecutive segments of one prompt. The result is the sums at the end of each."""

    sums: Tensor | None  # Of the preceding positions.
    hidden_states: Tensor  # [positions, hidden_size], after the lens.
    segment_lengths: list[int]


def accumulate_entropy_sums(sums: Tensor | None, logits: Tensor) -> Tensor:
    """The [3, vocab_size] sums after more positions. It overwrites `logits`, [positions, vocab_size]."""
    max_logit = logits.amax(0) if sums is None else torch.maximum(logits.amax(0), sums[0])
    weights = logits.sub_(max_logit).clamp_(min=-60).exp()  # An exp that underflows is very slow.
    mass, moment = weights.sum(0), logits.mul_(weights).sum(0)
    if sums is not None:
        old_max_logit, old_mass, old_moment = sums
        offset = old_max_logit - max_logit
        decay = offset.exp()
        mass.addcmul_(decay, old_mass)
        moment.addcmul_(decay, old_moment.addcmul(offset, old_mass))
    return torch.stack([max_logit, mass, moment])


def compute_entropy_vector(sums: Tensor) -> Tensor:
    mass, moment = sums[1], sums[2]
    return mass.log() - moment / mass
