"""Runs a packed batch through the transformers modules. It supports every device and architecture."""

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from sharpserve.engine.backends.attended_tokens import AttendedTokensFunction, find_attended_tokens
from sharpserve.engine.backends.base import BackendCapabilities, BackendName
from sharpserve.engine.backends.batch import ForwardBatch
from sharpserve.engine.backends.hidden_states import HiddenStates, LayerRecorder
from sharpserve.engine.backends.reference import attention
from sharpserve.engine.backends.reference.attention import AttentionMetadata, ReferenceAttentionMetadata
from sharpserve.engine.backends.reference.kv_cache import KVCache
from sharpserve.engine.backends.reference.mixers import PackedMixers
from sharpserve.engine.model.architecture import Architecture, find_decoder_layers
from sharpserve.engine.model.lm_head import LMHead
from sharpserve.engine.sampling.reference import SampleFunction, sample_tokens


class ReferenceBackend:
    def __init__(
        self, hf_model: Any, architecture: Architecture, lm_head: LMHead, name: BackendName = "torch"
    ) -> None:
        self.name, self.lm_head = name, lm_head
        self.capabilities = BackendCapabilities.for_device(lm_head.device)
        self.sample_tokens: SampleFunction = sample_tokens
        self.find_attended_tokens: AttendedTokensFunction = find_attended_tokens
        hf_model.set_attn_implementation(attention.ATTENTION_IMPLEMENTATION)
        self._hf_decoder = hf_model.get_decoder()
        layers = find_decoder_layers(hf_model, architecture)
        self.layer_devices = [next(layer.parameters(), hf_model).device for layer in layers]
        self.kv_cache = KVCache(architecture, self.layer_devices, hf_model.dtype)
        recurrent_layers = {index: layers[index] for index in sorted(architecture.recurrent_layers)}
        self._mixers = (
            PackedMixers(recurrent_layers, lm_head.hidden_size, hf_model.dtype) if recurrent_layers else None
        )
        self.state_cache = self._mixers.state_cache if self._mixers else None
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._record_input, index))

    def _record_input(self, layer: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._record_layer(layer, inputs[0][0])

    def allocate_kv_cache(self, page_count: int, attention_layers: Collection[int] = ()) -> None:
        self.kv_cache.allocate(page_count)

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        self.kv_cache.copy_pages(sources, targets)

    def forward(
        self,
        batch: ForwardBatch,
        states: HiddenStates,
        head_outputs: list[Tensor] | None = None,
    ) -> None:
        metadata = ReferenceAttentionMetadata(batch, self.kv_cache, head_outputs, states.attention)
        with self._mixers.bind_batch(batch) if self._mixers else nullcontext():
            self.run_layers(metadata, states.record_layer)

    def run_layers(self, metadata: AttentionMetadata, record_layer: LayerRecorder) -> None:
        self._record_layer = record_layer
        tokens, positions = metadata.tokens[None], metadata.positions[None]
        output = self._hf_decoder(
            input_ids=tokens, position_ids=positions, use_cache=False, paged_metadata=metadata
        )
        record_layer(len(self.layer_devices), output.last_hidden_state[0])
