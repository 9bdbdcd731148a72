"""CUDA graphs for steps of few rows: decoding, draft tokens and short prompts. One call launches a pass.

A graph repeats the same kernels on the same addresses. So all graphs read one static vector, and a batch is
padded to the next size that has a graph.
"""

import warnings
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharpserve.cache.prefix import count_pages
from sharpserve.engine.backends.attention_weights import AttentionInputs, AttentionRecorder
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.cuda.metadata import Layout, TritonAttentionMetadata, build_metadata
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.backends.reference.attention import ForwardFunction
from sharpserve.engine.backends.reference.kv_cache import KVCache
from sharpserve.engine.transfers import upload

_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)

# In a graph each row reads its keys by itself, where a prefill tile would share them among its rows.
_MAX_REPEATED_KEYS = 2**16


class _Capture(NamedTuple):
    """A graph, and the static tensors that a replay writes, by layer."""

    graph: torch.cuda.CUDAGraph
    hidden_states: dict[int, Tensor]
    attention_inputs: dict[int, AttentionInputs]


class DecodeGraphs:
    def __init__(
        self,
        forward_fn: ForwardFunction,
        kv_cache: KVCache,
        padding_page: int,
        max_rows: int,
        attention_layers: Collection[int],
    ) -> None:
        self.attention_layers = frozenset(attention_layers)  # Every graph retains these layers' queries.
        [self._device] = kv_cache.devices
        self._forward_fn, self._kv_cache = forward_fn, kv_cache
        self._padding = TokenChunk([0], 0, [padding_page])  # A valid row, so kernels needn't mask padding.
        self._buckets = _ROW_BUCKETS[: bisect_left(_ROW_BUCKETS, max_rows) + 1]
        max_batch = [self._padding] * self._buckets[-1]
        layout, _ = build_metadata(max_batch, kv_cache, self._device, decode_only=True)
        max_page_count = count_pages(kv_cache.architecture.max_context_length)
        capacity = sum(layout.sizes) + layout.row_count * max_page_count
        self._vector = torch.zeros(capacity, dtype=torch.long, device=self._device)

        with torch.cuda.device(self._device):
            stream, memory_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):
                    # The largest is captured first, so that the others reuse its memory.
                    self._graphs = {rows: self._capture(rows, memory_pool) for rows in self._buckets[::-1]}
            finally:
                stream.synchronize()

    def _capture(self, row_count: int, memory_pool: Any) -> _Capture:
        layout = self._upload_metadata([self._padding] * row_count)
        metadata = TritonAttentionMetadata(layout, {self._device: self._vector}, self._kv_cache)
        with _forbid_synchronization():  # This also compiles the kernels, which can't be done in a capture.
            self._forward_fn(metadata, lambda layer, hidden: None)
        graph, layers = torch.cuda.CUDAGraph(), dict[int, Tensor]()
        metadata.recorder = AttentionRecorder(self.attention_layers)
        with torch.cuda.graph(graph, memory_pool, torch.cuda.current_stream(), "thread_local"):
            self._forward_fn(metadata, layers.__setitem__)
        return _Capture(graph, layers, metadata.recorder.inputs)

    def _upload_metadata(self, chunks: list[TokenChunk]) -> Layout:
        layout, vector = build_metadata(chunks, self._kv_cache, self._device, decode_only=True)
        self._vector[: len(vector)].copy_(upload(vector, self._device))
        return layout

    def can_replay(self, batch: ForwardBatch) -> bool:
        if len(batch.tokens) == len(batch.chunks) <= self._buckets[-1]:
            return True
        repeated_key_count = sum((len(chunk.tokens) - 1) * chunk.stop for chunk in batch.chunks)
        return len(batch.tokens) <= self._buckets[-1] and repeated_key_count <= _MAX_REPEATED_KEYS

    def replay(self, batch: ForwardBatch, states: HiddenStates) -> None:
        row_count = len(batch.tokens)
        bucket = self._buckets[bisect_left(self._buckets, row_count)]
        self._upload_metadata(batch.chunks + [self._padding] * (bucket - row_count))
        batch.resolve_placeholders(self._vector[:row_count])
        graph, layers, states.attention.inputs = self._graphs[bucket]
        graph.replay()
        states.record_static_layers(layers, row_count)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """A model that synchronizes with the host can't be captured. Here it fails safely, before a capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
