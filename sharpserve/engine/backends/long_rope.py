"""LongRoPE, with the factors chosen for each sequence. transformers chooses by the batch's longest position.

A sequence of at most `short_length` tokens uses the short factors, and a longer one uses the long factors at
every position. Both are rows of one table, and a long sequence adds `short_length` to its positions.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sharpserve.engine.model.architecture import Architecture, build_unsupported_error


class LongRopeTable(nn.Module):
    """Replaces the model's rotary embedding. It reads no value on the host, so a CUDA graph can hold it."""

    def __init__(self, hf_rotary: nn.Module, lengths: tuple[int, int], device: torch.device) -> None:
        super().__init__()
        dtype_probe = torch.empty(0, device=device)
        tables = [hf_rotary(dtype_probe, torch.arange(length, device=device)[None]) for length in lengths]
        self._cos, self._sin = (torch.cat(parts, 1)[0].to(device) for parts in zip(*tables, strict=True))

    def forward(self, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        return self._cos[position_ids].to(hidden), self._sin[position_ids].to(hidden)


def replace_long_rope(hf_model: Any, architecture: Architecture) -> None:
    """Does nothing unless the model uses LongRoPE."""
    if short_length := architecture.short_rope_length:
        decoder, device = hf_model.get_decoder(), hf_model.get_input_embeddings().weight.device
        if not hasattr(decoder, "rotary_emb"):
            raise build_unsupported_error(hf_model.config, "its LongRoPE module could not be found")
        lengths = short_length, architecture.max_context_length
        decoder.rotary_emb = LongRopeTable(decoder.rotary_emb, lengths, device)
