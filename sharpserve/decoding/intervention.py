"""A change to the output of attention heads, applied before the output projection."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True, eq=False)
class HeadIntervention:
    """From position `start` on, each head's output becomes `gates * output + shifts`."""

    gates: Tensor  # [num_layers, num_heads], float32
    shifts: Tensor | None = None  # [num_layers, num_heads, head_dim], float32
    start: int = 0

    @cached_property
    def modified_layers(self) -> frozenset[int]:
        is_modified = (self.gates != 1).any(1)
        if self.shifts is not None:
            is_modified |= self.shifts.flatten(1).any(1)
        return frozenset(is_modified.nonzero().flatten().tolist())

    @cached_property
    def cache_key(self) -> bytes:
        tensors = (tensor for tensor in (self.gates, self.shifts) if tensor is not None)
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).digest()
