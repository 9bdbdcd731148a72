"""The state of a hybrid model's recurrent layers: linear attention, state-space or convolution.

A slot holds one sequence's state in all such layers. Unlike KV it has a constant size, and it describes
only the sequence's current length: it can be advanced or copied, but not truncated.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from sharpserve.engine.backends.batch import TokenChunk
from sharpserve.engine.config import MAX_TOKEN_SEQUENCES_PER_REQUEST

# For each of `max_num_seqs`. Up to twice that many sequences run, so admission never lacks a slot.
SLOTS_PER_SEQUENCE = 2 * MAX_TOKEN_SEQUENCES_PER_REQUEST
NUM_RESERVED_SLOTS = 1  # Slot 0, for forward passes outside the scheduler.


class StateCache:
    def __init__(self, examples: Mapping[int, Sequence[Tensor]]) -> None:
        """`examples` has each recurrent layer's state tensors for a batch of one sequence."""
        self._examples = examples
        self.slot_bytes: Counter[torch.device] = Counter()
        for tensors in examples.values():
            for tensor in tensors:
                self.slot_bytes[tensor.device] += tensor.nbytes
        self.allocate(NUM_RESERVED_SLOTS)

    def allocate(self, slot_count: int) -> None:
        """Replaces all slots. On the CPU, a slot's memory is committed on its first write."""
        self.slot_count = slot_count
        # The number of tokens that each slot's state has consumed. None if it is undefined.
        self.lengths: list[int | None] = [None] * slot_count
        self.layers: dict[int, list[Tensor]] = {}  # Each recurrent layer's [slots, ...] state tensors.
        for layer, tensors in self._examples.items():
            self.layers[layer] = [tensor.new_empty(slot_count, *tensor.shape[1:]) for tensor in tensors]

    def copy_slot(self, source: int, target: int) -> None:
        """It allocates no tensor, so it can't run out of memory."""
        for tensors in self.layers.values():
            for tensor in tensors:
                tensor[target].copy_(tensor[source])
        self.lengths[target] = self.lengths[source]

    @contextmanager
    def advance_slots(self, chunks: Sequence[TokenChunk]) -> Iterator[None]:
        """Encloses the forward pass of `chunks`. If that raises, their states become undefined."""
        if len({chunk.state_slot for chunk in chunks}) < len(chunks):
            raise ValueError("Each chunk of a batch needs its own state_slot.")
        for chunk in chunks:
            slot = chunk.state_slot
            if chunk.start == 0:
                for tensors in self.layers.values():
                    for tensor in tensors:
                        tensor[slot].zero_()
            elif chunk.start != self.lengths[slot]:
                raise ValueError(
                    f"A chunk starts at {chunk.start}, but state_slot {slot} has length {self.lengths[slot]}."
                )
            self.lengths[slot] = None
        yield
        for chunk in chunks:
            self.lengths[chunk.state_slot] = chunk.stop
