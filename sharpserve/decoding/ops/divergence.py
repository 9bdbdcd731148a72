"""The Jensen-Shannon divergence between next-token distributions."""

import torch
from torch import Tensor


def compute_js_divergence(p: Tensor, r: Tensor) -> Tensor:
    """In nats, from 0 to log 2, over the last dimension. `p` is broadcast against `r`."""
    mixture_entropy = _compute_entropy(torch.lerp(p, r, 0.5))
    return (mixture_entropy - (_compute_entropy(p) + _compute_entropy(r)) / 2).clamp(min=0)


def _compute_entropy(p: Tensor) -> Tensor:
    # The clamp replaces the test for zero in torch.special.entr, which is not vectorized on the CPU.
    return -p.clamp(min=1e-30).log_().mul_(p).sum(-1)
