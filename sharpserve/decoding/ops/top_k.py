"""Finds the largest logits without sorting the full vocabulary."""

import torch
from torch import Tensor

_BLOCK_SIZE = 128


def find_top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logits.topk(count)` in one pass: the result lies in the `count` blocks with the largest maxima."""
    size, device = logits.shape[-1], logits.device
    count, aligned_size = min(count, size), size - size % _BLOCK_SIZE
    if 4 * count * _BLOCK_SIZE > aligned_size:
        return logits.topk(count)
    block_maxima = logits[..., :aligned_size].unflatten(-1, (-1, _BLOCK_SIZE)).amax(-1)
    blocks = block_maxima.topk(count, sorted=False).indices
    tokens = (blocks[..., None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE, device=device)).flatten(-2)
    if aligned_size < size:
        remainder = torch.arange(aligned_size, size, device=device).expand(*logits.shape[:-1], -1)
        tokens = torch.cat([tokens, remainder], -1)
    values, indices = logits.gather(-1, tokens).topk(count)
    return values, tokens.gather(-1, indices)
