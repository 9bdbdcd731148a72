"""Runs transformers' recurrent token mixers on a packed batch, with their states in a `StateCache`.

A mixer takes [sequences, tokens, hidden_size] and a transformers `Cache`, which it continues from and
updates. Chunks of equal length form one such batch, so all decoding sequences share a call.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.state_cache import StateCache
from sharpserve.engine.transfers import upload

MixerForward = Callable[[Tensor, Cache], Tensor]

# Mamba 2's scan pads each sequence to a multiple of its `chunk_size`, with a square matrix of that size for
# each head. The size affects only rounding. At Granite's 256, a batch of short chunks takes gigabytes.
_MAX_SCAN_CHUNK_SIZE = 32


class ChunkGroup(NamedTuple):
    rows: Tensor  # [chunks, tokens]
    slots: Tensor  # [chunks]


class PackedMixers:
    def __init__(self, layers: Mapping[int, nn.Module], hidden_size: int, dtype: torch.dtype) -> None:
        """Replaces the `forward` of the mixer in each of the recurrent decoder `layers`."""
        examples = {}
        for index, layer in layers.items():
            mixer: Any
            [mixer] = (module for module in layer.children() if hasattr(module, "layer_idx"))
            if hasattr(mixer, "chunk_size"):
                mixer.chunk_size = min(mixer.chunk_size, _MAX_SCAN_CHUNK_SIZE)
            # One call shows the shapes, dtypes and device of its state.
            cache, device = _build_cache(index, []), next(mixer.parameters()).device
            mixer.forward(torch.zeros(1, 2, hidden_size, dtype=dtype, device=device), cache)
            examples[index] = _get_states(cache, index)
            mixer.forward = partial(self._run_mixer, index, mixer.forward)
        self.state_cache = StateCache(examples)

    @contextmanager
    def bind_batch(self, batch: ForwardBatch) -> Iterator[None]:
        """Encloses the forward pass of `batch`."""
        by_length = defaultdict(list)
        for chunk in batch.chunks:
            by_length[len(chunk.tokens)].append(chunk)
        self._groups = {
            device: [_build_group(chunks, device) for chunks in by_length.values()]
            for device in self.state_cache.slot_bytes
        }
        with self.state_cache.advance_slots(batch.chunks):
            yield

    def _run_mixer(self, layer: int, forward: MixerForward, hidden_states: Tensor, **ignored: Any) -> Tensor:
        """Maps [1, rows, hidden_size] to the same shape."""
        buffers, output = self.state_cache.layers[layer], torch.empty_like(hidden_states)
        for rows, slots in self._groups[hidden_states.device]:
            cache = _build_cache(layer, [buffer.index_select(0, slots) for buffer in buffers])
            output[0, rows] = forward(hidden_states[0, rows], cache)
            for buffer, state in zip(buffers, _get_states(cache, layer), strict=True):
                buffer.index_copy_(0, slots, state)
        return output


def _build_group(chunks: list[TokenChunk], device: torch.device) -> ChunkGroup:
    rows = [range(chunk.first_row, chunk.first_row + len(chunk.tokens)) for chunk in chunks]
    return ChunkGroup(upload(rows, device), upload([chunk.state_slot for chunk in chunks], device))


def _build_cache(layer: int, states: list[Tensor]) -> Any:
    """The inverse of `_get_states`. A mixer reads only the entry at its own index."""
    cache: Any = Cache(layers=[LinearAttentionLayer()] * (layer + 1))
    for update, state in zip((cache.update_conv_state, cache.update_recurrent_state), states, strict=False):
        update(state, layer)
    return cache


def _get_states(cache: Any, layer: int) -> list[Tensor]:
    """The convolution's last inputs, and then the recurrent state if the mixer has one."""
    entry = cache.layers[layer]
    return [state for state in (entry.conv_states[0], entry.recurrent_states[0]) if state is not None]
