"""A grammar that forces an output's first tokens, and then allows any token."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass
class ForcedPrefix:
    """Unlike replayed tokens, these are decoded one by one, so each gets its grounding projection."""

    tokens: list[int]
    output_length: int = 0

    def apply_token_bitmask(self, logits: Tensor) -> None:
        if self.output_length < len(self.tokens):
            token = self.tokens[self.output_length]
            logits[:token].fill_(-torch.inf)
            logits[token + 1 :].fill_(-torch.inf)

    def is_forced(self, token: int) -> bool:
        return self.output_length < len(self.tokens)

    def advance(self, token: int) -> None:
        self.output_length += 1

    def copy(self) -> "ForcedPrefix":
        return replace(self)
