"""A batch as one vector of integers, so that a step is one upload and a CUDA graph has one input."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.engine.backends.attention_weights import AttentionRecorder
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk, compute_slots
from sharpserve.engine.backends.cuda.kernels import attention
from sharpserve.engine.backends.cuda.kernels.attention import MAX_SPLITS, TILE_FIELDS, AttentionOptions
from sharpserve.engine.backends.reference.attention import build_attention_inputs
from sharpserve.engine.backends.reference.kv_cache import KVCache
from sharpserve.engine.transfers import upload

IntArray = NDArray[np.int64]

DECODE_PROGRAMS = 264  # Splitting aims at this many programs: two for each multiprocessor of an H100.
MIN_SPLIT_KEYS = 64

_device_copies = WeakIdKeyDictionary()  # Of interventions' tensors. A copy lives as long as its source.


class Layout(NamedTuple):
    """The sizes of the vector's parts, in the order of `_Parts`. The page tables take the rest."""

    row_count: int
    prefill_tile_count: int
    decode_tile_count: int
    merge_count: int

    @property
    def sizes(self) -> list[int]:
        tile_sizes = [self.prefill_tile_count * TILE_FIELDS, self.decode_tile_count * TILE_FIELDS]
        return [*[self.row_count] * 3, *tile_sizes, self.merge_count]


class _Parts(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    prefill_tiles: Tensor
    decode_tiles: Tensor
    first_tiles: Tensor
    page_tables: Tensor


def _expand_counts(counts: IntArray) -> tuple[IntArray, IntArray]:
    """For items that each have `counts` parts: every part's item, and its index within that item."""
    items = np.repeat(np.arange(len(counts)), counts)
    return items, np.arange(len(items)) - (counts.cumsum() - counts)[items]


def build_metadata(
    chunks: Sequence[TokenChunk], kv_cache: KVCache, device: torch.device, *, decode_only: bool = False
) -> tuple[Layout, Tensor]:
    """Takes `chunks` in row order, and returns the vector on the host.

    With `decode_only`, every row has decode tiles, and the layout depends on nothing but the row count.
    """
    records = [(len(chunk.tokens), chunk.start, len(chunk.pages), chunk.rotary_offset) for chunk in chunks]
    counts, starts, table_sizes, rotary_offsets = map(np.array, zip(*records, strict=True))
    tokens = np.fromiter(chain.from_iterable([chunk.tokens for chunk in chunks]), np.int64)
    page_tables = np.fromiter(chain.from_iterable([chunk.pages for chunk in chunks]), np.int64)
    interventions = np.zeros((len(chunks), 3), np.int64)
    for index, chunk in enumerate(chunks):
        if intervention := chunk.intervention:
            gates = _get_device_address(intervention.gates, device)
            shifts = _get_device_address(intervention.shifts, device)
            interventions[index] = gates, shifts, intervention.start

    chunk_indices, offsets = _expand_counts(counts)
    positions = starts[chunk_indices] + offsets
    table_offsets = (table_sizes.cumsum() - table_sizes)[chunk_indices]
    slots = compute_slots(page_tables, table_offsets * PAGE_TOKENS + positions)

    def build_tiles(rows: IntArray, token_counts: IntArray, *key_fields: IntArray) -> IntArray:
        fields = (rows, token_counts, positions[rows], table_offsets[rows], *key_fields)
        return np.column_stack([*fields, interventions[chunk_indices[rows]]]).ravel()

    num_kv_heads, head_dim = kv_cache.architecture.num_kv_heads, kv_cache.architecture.head_dim
    group_size = kv_cache.architecture.num_heads // num_kv_heads
    tiling = attention.choose_tiling(group_size, head_dim, kv_cache.dtype.itemsize, is_decode=False)
    tile_tokens = tiling.queries // group_size
    is_decode = (counts[chunk_indices] == 1) | decode_only
    # Longest first, so that no long tile starts when the others are nearly done.
    order = np.argsort(-positions, kind="stable")

    rows = order[(~is_decode & (offsets % tile_tokens == 0))[order]]
    sizes = np.minimum(tile_tokens, counts[chunk_indices[rows]] - offsets[rows])
    prefill_tiles = build_tiles(rows, sizes, np.zeros_like(rows), positions[rows] + sizes, np.ones_like(rows))

    rows = order[is_decode[order]]
    max_splits = min(MAX_SPLITS, -(-DECODE_PROGRAMS // num_kv_heads))
    key_counts = positions[rows] + 1
    split_keys = MIN_SPLIT_KEYS * max(1, -(-int(key_counts.sum()) // (max_splits * MIN_SPLIT_KEYS)))
    split_counts = -(-key_counts // split_keys)
    split_rows, split_indices = _expand_counts(split_counts)
    key_starts = split_indices * split_keys
    key_stops = np.minimum(key_starts + split_keys, key_counts[split_rows])
    key_fields = (key_starts, key_stops, split_counts[split_rows])
    decode_tiles = build_tiles(rows[split_rows], np.ones_like(split_rows), *key_fields)
    # Splitting adds fewer than `max_splits` tiles, so only that many of the longest rows can be split.
    first_tiles = (split_counts.cumsum() - split_counts)[:max_splits]
    padding = np.zeros((len(rows) + max_splits - 1 - len(split_rows)) * TILE_FIELDS * decode_only, np.int64)

    decode_tile_count = (len(decode_tiles) + len(padding)) // TILE_FIELDS
    layout = Layout(len(tokens), len(prefill_tiles) // TILE_FIELDS, decode_tile_count, len(first_tiles))
    rotary_positions = positions + rotary_offsets[chunk_indices]
    parts = (tokens, rotary_positions, slots, prefill_tiles, decode_tiles, padding, first_tiles, page_tables)
    return layout, torch.from_numpy(np.concatenate(parts))


def _get_device_address(tensor: Tensor | None, device: torch.device) -> int:
    if tensor is None:
        return 0
    if (copies := _device_copies.get(tensor)) is None:
        copies = _device_copies[tensor] = {}
    if device not in copies:
        copies[device] = upload(tensor.contiguous(), device, torch.float32)
    return int(copies[device].data_ptr())


class TritonAttentionMetadata:
    """It holds only views of `vectors`, so it stays valid when a graph's vector is overwritten."""

    def __init__(self, layout: Layout, vectors: Mapping[torch.device, Tensor], kv_cache: KVCache) -> None:
        self.kv_cache, self.recorder = kv_cache, AttentionRecorder()
        self._parts = {}
        for device, vector in vectors.items():
            parts = _Parts(*vector.split([*layout.sizes, len(vector) - sum(layout.sizes)]))
            self._parts[device] = parts._replace(
                prefill_tiles=parts.prefill_tiles.view(layout.prefill_tile_count, TILE_FIELDS),
                decode_tiles=parts.decode_tiles.view(layout.decode_tile_count, TILE_FIELDS),
            )
        self.tokens, self.positions, *_ = self._parts[kv_cache.layer_devices[0]]

    @classmethod
    def from_batch(cls, batch: ForwardBatch, kv_cache: KVCache) -> "TritonAttentionMetadata":
        vectors = {}
        for device in kv_cache.devices:
            layout, vector = build_metadata(batch.chunks, kv_cache, device)
            vectors[device] = upload(vector, device)
        metadata = cls(layout, vectors, kv_cache)
        batch.resolve_placeholders(metadata.tokens)
        return metadata

    def get_slots(self, layer: int) -> Tensor:
        return self._parts[self.kv_cache.layer_devices[layer]].slots

    def attend(
        self, layer: int, queries: Tensor, scaling: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        architecture, parts = self.kv_cache.architecture, self._parts[queries.device]
        window = architecture.sliding_windows[layer] or architecture.max_context_length
        options = AttentionOptions(layer, window, scaling, softcap, sinks)
        queries = queries.contiguous()
        if layer in self.recorder.layers:
            inputs = build_attention_inputs(self.kv_cache, layer, queries, scaling, softcap, sinks)
            self.recorder.inputs[layer] = inputs
        keys, values = self.kv_cache[layer]
        outputs = torch.empty_like(queries)
        for tiles, first_tiles in ((parts.prefill_tiles, None), (parts.decode_tiles, parts.first_tiles)):
            if len(tiles):
                attention.attend(
                    queries, keys, values, outputs, tiles, parts.page_tables, first_tiles, options
                )
        return outputs
