"""Paged attention in plain torch, registered with transformers' attention interface."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from sharpserve.cache.prefix import PAGE_TOKENS
from sharpserve.engine.backends.attention_weights import AttentionInputs, AttentionRecorder, normalize_scores
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk, compute_slots
from sharpserve.engine.backends.hidden_states import LayerRecorder
from sharpserve.engine.backends.reference.kv_cache import KVCache
from sharpserve.engine.transfers import upload

ATTENTION_IMPLEMENTATION = "sharpserve"


class AttentionMetadata(Protocol):
    """A batch on the model's devices. The transformers model passes it down as one keyword argument."""

    tokens: Tensor
    positions: Tensor  # For the position embedding, so they include `TokenChunk.rotary_offset`.
    kv_cache: KVCache

    def get_slots(self, layer: int) -> Tensor:
        """Each row's KV slot, on the device of `layer`."""

    def attend(
        self, layer: int, queries: Tensor, scaling: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """Maps [rows, heads, head_dim] to the same shape, once the rows' keys and values are stored."""


ForwardFunction = Callable[[AttentionMetadata, LayerRecorder], None]  # From the embedding to the final norm.


def apply_paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_metadata: AttentionMetadata,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **ignored: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, head_dim] tensors, and returns [1, rows, heads, head_dim]."""
    layer = module.layer_idx
    for cache, update in zip(paged_metadata.kv_cache[layer], (key, value), strict=True):
        cache[paged_metadata.get_slots(layer)] = update[0].transpose(0, 1).to(cache.dtype)
    scaling = scaling or query.shape[-1] ** -0.5
    return paged_metadata.attend(layer, query[0].transpose(0, 1), scaling, softcap, s_aux)[None], None


def build_attention_inputs(
    kv_cache: KVCache,
    layer: int,
    queries: Tensor,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> AttentionInputs:
    keys = torch.unflatten(kv_cache[layer][0], 0, (-1, PAGE_TOKENS)).transpose(1, 2)
    return AttentionInputs(
        queries, keys, kv_cache.architecture.sliding_windows[layer], scaling, softcap, sinks
    )


@dataclass
class ReferenceAttentionMetadata:
    """Attends one chunk at a time."""

    batch: ForwardBatch
    kv_cache: KVCache
    head_outputs: list[Tensor] | None = None
    recorder: AttentionRecorder = field(default_factory=AttentionRecorder)

    def __post_init__(self) -> None:
        chunks, devices = self.batch.chunks, list(self.kv_cache.devices)  # The first has the embedding.
        self.tokens = self.batch.resolve_placeholders(upload(self.batch.tokens, devices[0]))
        positions = [
            position + chunk.rotary_offset for chunk in chunks for position in range(chunk.start, chunk.stop)
        ]
        self.positions = upload(positions, devices[0])
        contexts = [compute_slots(chunk.pages, np.arange(chunk.stop)) for chunk in chunks]
        row_slots = np.concatenate(
            [slots[chunk.start :] for chunk, slots in zip(chunks, contexts, strict=True)]
        )
        self._row_slots = {device: upload(row_slots, device) for device in devices}
        self._context_slots = {device: [upload(slots, device) for slots in contexts] for device in devices}

    def get_slots(self, layer: int) -> Tensor:
        return self._row_slots[self.kv_cache.layer_devices[layer]]

    def attend(
        self, layer: int, queries: Tensor, scaling: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        if layer in self.recorder.layers:
            inputs = build_attention_inputs(self.kv_cache, layer, queries, scaling, softcap, sinks)
            self.recorder.inputs[layer] = inputs
        outputs, caches = [], self.kv_cache[layer]
        for chunk, slots in zip(self.batch.chunks, self._context_slots[queries.device], strict=True):
            window = self.kv_cache.architecture.sliding_windows[layer] or chunk.stop
            first_key = max(0, chunk.start + 1 - window)
            positions = torch.arange(first_key, chunk.stop, device=queries.device)
            distance = positions[chunk.start - first_key :, None] - positions
            mask = (distance >= 0) & (distance < window)
            query = queries[chunk.first_row : chunk.first_row + len(chunk.tokens)].transpose(0, 1)
            keys, values = (cache.index_select(0, slots[first_key:]).transpose(0, 1) for cache in caches)

            if softcap is None and sinks is None:
                output = torch.nn.functional.scaled_dot_product_attention(
                    query[None], keys[None], values[None], mask, scale=scaling, enable_gqa=True
                )[0]
            else:
                group_size = len(query) // len(keys)
                keys, values = (tensor.float().repeat_interleave(group_size, 0) for tensor in (keys, values))
                weights = normalize_scores(query.float() @ keys.mT * scaling, mask, softcap, sinks)
                output = (weights @ values).to(query.dtype)
            outputs.append(_apply_intervention(output.transpose(0, 1), chunk, layer))
        result = torch.cat(outputs)
        if self.head_outputs is not None:
            self.head_outputs.append(result.cpu())
        return result


def _apply_intervention(output: Tensor, chunk: TokenChunk, layer: int) -> Tensor:
    if (intervention := chunk.intervention) and layer in intervention.modified_layers:
        rows = output[max(0, intervention.start - chunk.start) :]
        rows *= upload(intervention.gates[layer, :, None], output.device, output.dtype)
        if intervention.shifts is not None:
            # They are padded to the largest head size of any layer.
            rows += upload(intervention.shifts[layer, :, : rows.shape[2]], output.device, output.dtype)
    return output


AttentionInterface.register(ATTENTION_IMPLEMENTATION, apply_paged_attention)
