"""How well each layer's difference from the final logits aligns with the gradient for each candidate."""

import torch
from torch import Tensor

from sharpserve.decoding.base import LMHeadProtocol

_MASKED_LOGIT = -1e30  # Zero probability, but finite, so that the difference of two is 0 and not NaN.


def compute_layer_sums(layer_logits: Tensor, logits: Tensor) -> Tensor:
    """With m a layer's logits, w = exp(m - max m) and d = m - logits: max m, and the sums of w, ww, wd, dd.

    [rows, layers, vocab_size] and [rows, vocab_size] -> [5, rows, layers].
    """
    max_logit = layer_logits.amax(2)
    # An exp that underflows is very slow.
    weights = (layer_logits - max_logit[:, :, None]).clamp_(min=-60).exp_()
    direction = layer_logits - logits[:, None]
    pairs = (weights, weights), (weights, direction), (direction, direction)
    return torch.stack([max_logit, weights.sum(2), *(torch.linalg.vecdot(*pair) for pair in pairs)])


def compute_alignment(
    lm_head: LMHeadProtocol,
    layer_logits: Tensor,
    logits: Tensor,
    tokens: Tensor,
    is_kept: Tensor,
    row_mask: Tensor | None = None,
) -> Tensor:
    """max(0, cos(layer_logits - logits, t - e_i)) for each candidate i, as [rows, layers, top].

    t is softmax(layer_logits), with 0 for candidates where `is_kept` is false, and e_i is one-hot. The sums
    over the other tokens are the same for every i, so they are computed once. Both logits are overwritten.
    """
    index = tokens[:, None].expand(-1, layer_logits.shape[1], -1)
    candidate_logits = layer_logits.gather(2, index)
    direction = candidate_logits - logits.gather(1, tokens)[:, None]
    max_logit, mass, squares, dot, direction_squares = lm_head.compute_layer_sums(
        layer_logits.scatter_(2, index, _MASKED_LOGIT), logits.scatter_(1, tokens, _MASKED_LOGIT), row_mask
    )[..., None]

    log_total = torch.logaddexp(candidate_logits.logsumexp(2, keepdim=True), max_logit + mass.log())
    scale = (max_logit - log_total).exp()  # From w to t.
    probabilities = (candidate_logits - log_total).exp() * is_kept[:, None]
    gradients = probabilities[:, :, None] - torch.eye(tokens.shape[1], device=tokens.device)  # t - e_i

    gradient_norm = (scale.square() * squares + gradients.square().sum(3)).sqrt()
    direction_norm = (direction_squares + direction.square().sum(2, keepdim=True)).sqrt()
    dot = scale * dot + (gradients * direction[:, :, None]).sum(3)
    return torch.relu(dot / (direction_norm * gradient_norm).clamp(min=1e-20))
