"""Runs a packed batch on GPUs: by a CUDA graph if one covers the batch, and otherwise eagerly."""

import logging
from collections.abc import Collection

import torch

from sharpserve.engine.backends.attended_tokens import AttendedTokensFunction, find_attended_tokens
from sharpserve.engine.backends.base import BackendCapabilities, BackendName
from sharpserve.engine.backends.batch import ForwardBatch
from sharpserve.engine.backends.cuda.graphs import DecodeGraphs
from sharpserve.engine.backends.cuda.lm_head import TritonLMHead, sample_tokens
from sharpserve.engine.backends.cuda.metadata import TritonAttentionMetadata
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.backends.reference.attention import ForwardFunction
from sharpserve.engine.backends.reference.kv_cache import KVCache
from sharpserve.engine.model.lm_head import LMHead, LMHeadWeights
from sharpserve.engine.sampling.reference import SampleFunction

logger = logging.getLogger(__name__)


class CudaBackend:
    def __init__(
        self,
        name: BackendName,
        forward_fn: ForwardFunction,
        kv_cache: KVCache,
        head_weights: LMHeadWeights,
        max_graph_rows: int,
    ) -> None:
        self.name, self.layer_devices, self.max_graph_rows = name, kv_cache.layer_devices, max_graph_rows
        self.lm_head: LMHead = TritonLMHead(head_weights)
        is_fused = name == "triton-fused"
        self.capabilities = BackendCapabilities.for_device(self.lm_head.device, is_fused=is_fused)
        self.sample_tokens: SampleFunction = sample_tokens
        self.find_attended_tokens: AttendedTokensFunction = find_attended_tokens
        self.graphs: DecodeGraphs | None = None
        self._forward_fn, self._kv_cache = forward_fn, kv_cache
        self._can_capture = len(kv_cache.devices) == 1

    @torch.inference_mode()
    def allocate_kv_cache(self, page_count: int, attention_layers: Collection[int] = ()) -> None:
        self.graphs = None  # They hold the addresses of the old KV cache.
        self._kv_cache.allocate(page_count + 1)  # The last page is for a graph's padding rows.
        if not self._can_capture:
            return
        try:
            self.graphs = DecodeGraphs(
                self._forward_fn, self._kv_cache, page_count, self.max_graph_rows, attention_layers
            )
        except Exception as error:
            self._can_capture = False
            logger.warning("CUDA graphs are disabled, since this model can't be captured: %r", error)

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        self._kv_cache.copy_pages(sources, targets)

    def forward(self, batch: ForwardBatch, states: HiddenStates) -> None:
        if (
            self.graphs
            and states.attention.layers <= self.graphs.attention_layers
            and self.graphs.can_replay(batch)
        ):
            self.graphs.replay(batch, states)
        else:
            metadata = TritonAttentionMetadata.from_batch(batch, self._kv_cache)
            metadata.recorder = states.attention
            self._forward_fn(metadata, states.record_layer)
