"""Runs a packed batch through a model on the CPU, with one kernel call for each layer."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sharpserve.cache.prefix import PAGE_TOKENS, count_pages
from sharpserve.engine.backends.attended_tokens import AttentionQuery, Heads
from sharpserve.engine.backends.attention_weights import AttentionInputs, AttentionRecorder
from sharpserve.engine.backends.base import BackendCapabilities, BackendName, ModelBackend
from sharpserve.engine.backends.batch import ForwardBatch, TokenChunk
from sharpserve.engine.backends.cpu.kernels.attended_tokens import HEAD, find_attended_tokens
from sharpserve.engine.backends.cpu.kernels.attention import (
    CHUNK,
    compute_scratch_bytes,
    multiply_packed_keys,
    view_keys,
)
from sharpserve.engine.backends.cpu.kernels.decoder_layer import (
    BATCH,
    GATE_COEFFICIENTS,
    LAYER,
    decoder_layer_kernel,
)
from sharpserve.engine.backends.cpu.kernels.linear import FORMAT_IDS, PackedLinear, Panels, pack_linear_layers
from sharpserve.engine.backends.cpu.kernels.memory import allocate_huge_pages
from sharpserve.engine.backends.cpu.kernels.runtime import Array, set_fields
from sharpserve.engine.backends.cpu.kernels.vector import VECTOR_WIDTH
from sharpserve.engine.backends.cpu.lm_head import CpuLMHead, sample_tokens
from sharpserve.engine.backends.hidden_states import HiddenStates
from sharpserve.engine.backends.reference.model import ReferenceBackend
from sharpserve.engine.model.architecture import Architecture
from sharpserve.engine.model.layer_structure import LayerStructure, get_layer_structure
from sharpserve.engine.model.lm_head import LMHead, LMHeadWeights
from sharpserve.engine.sampling.reference import SampleFunction

_PREFAULT_BYTES_PER_THREAD = 2**22  # Two huge pages.


def build_cpu_backend(
    hf_model: Any, architecture: Architecture, *, quantize: bool, fuse: bool
) -> ModelBackend:
    """Consumes `hf_model`: its modules are replaced one at a time, so the weights are never held twice."""
    lm_head = CpuLMHead(LMHeadWeights.from_hf_model(hf_model), quantize=quantize)
    config, structure = hf_model.config.get_text_config(), get_layer_structure(hf_model.config)
    if fuse and structure and structure.activation in GATE_COEFFICIENTS:
        sizes = (config.hidden_size, config.intermediate_size, architecture.head_dim)
        if all(size % VECTOR_WIDTH == 0 for size in sizes):
            return CpuBackend(hf_model, architecture, structure, lm_head, quantize=quantize)
    pack_linear_layers(hf_model.get_decoder(), quantize=quantize)
    return ReferenceBackend(hf_model, architecture, lm_head, "linear")


class FusedLayer:
    """Replaces one decoder layer, and owns the tensors that its kernel record points to."""

    def __init__(
        self,
        hf_layer: Any,
        architecture: Architecture,
        structure: LayerStructure,
        batch: Array,
        *,
        quantize: bool,
    ) -> None:
        def pack(parent: nn.Module, *names: str) -> PackedLinear:
            linears = [getattr(parent, name) for name in names]
            bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
            return PackedLinear([linear.weight for linear in linears], bias, quantize=quantize)

        attention, mlp = hf_layer.self_attn, hf_layer.mlp
        self._matrices = {
            "qkv": pack(attention, *structure.qkv_projections),
            "output": pack(attention, "o_proj"),
            "gate_up": pack(mlp, *structure.gate_up_projections),
            "down": pack(mlp, "down_proj"),
        }
        self._norms = _build_norm_weights(hf_layer, structure)
        self.uses_rotary, self.scaling = structure.uses_rotary(hf_layer), attention.scaling
        self.rotary_arguments = (attention.layer_type,) if structure.has_rotary_by_layer_type else ()

        self.keys = torch.empty(0)  # A view of the KV cache.
        self.record = np.zeros((), LAYER)
        self.address, self.attention_address = self.record.ctypes.data, self.record["attention"].ctypes.data
        gate_linear, gate_cubic = GATE_COEFFICIENTS[structure.activation]
        set_fields(
            self.record,
            batch=batch.ctypes.data,
            epsilon=attention.config.rms_norm_eps,
            is_qk_norm_per_head=structure.is_qk_norm_per_head,
            residual_scale=structure.get_residual_scale(hf_layer),
            gate_linear=gate_linear,
            gate_cubic=gate_cubic,
        )
        records = {name: matrix.record for name, matrix in self._matrices.items()}
        set_fields(self.record, **self._norms, **records)
        set_fields(
            self.record["attention"],
            layer=attention.layer_idx,
            format_id=FORMAT_IDS[attention.o_proj.weight.dtype],
            heads=architecture.num_heads,
            kv_heads=architecture.num_kv_heads,
            head_dim=architecture.head_dim,
            window=architecture.sliding_windows[attention.layer_idx],
            scaling=attention.scaling,
        )


def _build_norm_weights(hf_layer: Any, structure: LayerStructure) -> dict[str, Tensor]:
    """The float32 weights of the norms that the layer has, by their fields in `LAYER`."""
    norms = {
        "query_norm": getattr(hf_layer.self_attn, "q_norm", None),
        "key_norm": getattr(hf_layer.self_attn, "k_norm", None),
    }
    for field in ("attention_input_norm", "attention_output_norm", "mlp_input_norm", "mlp_output_norm"):
        if name := getattr(structure, field):
            norms[field] = getattr(hf_layer, name)
    return {
        field: norm.weight.float() + structure.norm_weight_offset for field, norm in norms.items() if norm
    }


class CpuBackend:
    name: BackendName = "fused"

    def __init__(
        self,
        hf_model: Any,
        architecture: Architecture,
        structure: LayerStructure,
        lm_head: CpuLMHead,
        *,
        quantize: bool,
    ) -> None:
        self.lm_head: LMHead = lm_head
        self.capabilities = BackendCapabilities.for_device(lm_head.device, is_fused=True)
        self.layer_devices = [lm_head.device] * architecture.num_layers
        self.sample_tokens: SampleFunction = sample_tokens
        config, decoder = hf_model.config.get_text_config(), hf_model.get_decoder()
        self._architecture, self._rotary, self._norm = architecture, decoder.rotary_emb, decoder.norm.float()
        output_weight = hf_model.get_output_embeddings().weight
        self._embed = (
            lm_head.packed_weights.gather_weight_rows
            if decoder.embed_tokens.weight is output_weight
            else nn.Embedding.from_pretrained(decoder.embed_tokens.weight.clone())
        )
        self._embedding_scale = structure.get_embedding_scale(decoder, output_weight.dtype)
        self._kv_cache = torch.empty(0, dtype=output_weight.dtype)
        self._attention_size = architecture.num_heads * architecture.head_dim
        self._qkv_size = self._attention_size + 2 * architecture.num_kv_heads * architecture.head_dim
        self._max_row_size = max(config.hidden_size, 2 * config.intermediate_size, self._attention_size)
        self._batch = np.zeros((), BATCH)
        self._row_capacity = self._rotary_length = 0
        self._layers = [
            FusedLayer(decoder.layers.pop(0), architecture, structure, self._batch, quantize=quantize)
            for _ in range(architecture.num_layers)
        ]

    def allocate_kv_cache(self, page_count: int, attention_layers: Collection[int] = ()) -> None:
        architecture = self._architecture
        matrix_size = PAGE_TOKENS * architecture.head_dim
        layer_size = 2 * architecture.num_kv_heads * matrix_size
        # One spare matrix makes their number odd, which spreads a head's pages over the CPU cache's sets.
        page_size = architecture.num_layers * layer_size + matrix_size
        self._kv_cache = allocate_huge_pages(page_count * page_size, self._kv_cache.dtype).view(-1, page_size)
        for layer, matrices in zip(self._layers, self._kv_cache.split(layer_size, 1), strict=False):
            layer.keys = view_keys(matrices, architecture.head_dim)
            set_fields(layer.record["attention"], kv_cache=matrices, page_bytes=self._kv_cache[0].nbytes)
        self._num_prefaulted_pages, self._num_threads = 0, torch.get_num_threads()
        self._row_capacity = 0  # `_panels` depends on the thread count.
        max_page_count = count_pages(architecture.max_context_length)
        attention_bytes = compute_scratch_bytes(architecture.head_dim, max_page_count)
        scratch_bytes = max(4 * self._max_row_size, attention_bytes)
        self._scratch = torch.empty(self._num_threads * scratch_bytes, dtype=torch.uint8)
        set_fields(self._batch, scratch=self._scratch, scratch_bytes=scratch_bytes)

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        self._prefault_pages(max(targets))
        self._kv_cache[targets] = self._kv_cache[sources]

    def forward(self, batch: ForwardBatch, states: HiddenStates) -> None:
        self._reserve_rows(len(batch.tokens))
        hidden = self._embed(batch.resolve_placeholders(torch.tensor(batch.tokens))).float()
        if self._embedding_scale != 1:
            hidden *= self._embedding_scale
        self._extend_rotary_tables(max(chunk.stop + chunk.rotary_offset for chunk in batch.chunks))
        page_tables = [np.array(chunk.pages, np.int64) for chunk in batch.chunks]
        self._prefault_pages(max(max(chunk.pages[: count_pages(chunk.stop)]) for chunk in batch.chunks))
        chunks = np.array(list(map(_build_chunk_record, batch.chunks, page_tables)), CHUNK)
        set_fields(self._batch, chunks=chunks.ctypes.data, chunk_count=len(chunks), hidden=hidden)
        for index, layer in enumerate(self._layers):
            states.record_layer(index, hidden)
            decoder_layer_kernel(layer.address, self._num_threads)
            if index in states.attention.layers:
                states.attention.inputs[index] = self._copy_attention_inputs(index, len(hidden))
        states.record_layer(len(self._layers), self._norm(hidden))

    def _copy_attention_inputs(self, index: int, row_count: int) -> AttentionInputs:
        """Call it before the next layer overwrites the queries."""
        architecture, layer = self._architecture, self._layers[index]
        queries = self._qkv[:row_count, : self._attention_size].copy()
        return AttentionInputs(
            torch.from_numpy(queries.reshape(row_count, architecture.num_heads, -1)),
            layer.keys,
            architecture.sliding_windows[index],
            layer.scaling,
            multiply_keys=multiply_packed_keys,
        )

    def find_attended_tokens(
        self, recorder: AttentionRecorder, heads: Heads, queries: Sequence[AttentionQuery]
    ) -> Tensor:
        records = [
            (self._layers[layer].attention_address, recorder.inputs[layer].queries.data_ptr(), head)
            for layer, head in heads
        ]
        return find_attended_tokens(np.array(records, HEAD), queries, self._scratch, self._num_threads)

    def _prefault_pages(self, last_page: int) -> None:
        """All threads share the page faults here. In a kernel, one would take them while the rest waited."""
        if last_page >= self._num_prefaulted_pages:
            stop = last_page + 1 + self._num_threads * _PREFAULT_BYTES_PER_THREAD // self._kv_cache[0].nbytes
            self._kv_cache[self._num_prefaulted_pages : stop].zero_()
            self._num_prefaulted_pages = stop

    def _extend_rotary_tables(self, min_length: int) -> None:
        if min_length > self._rotary_length:
            max_length = self._architecture.max_context_length + self._architecture.short_rope_length
            length = max(min_length, min(2 * min_length, max_length))
            layers, positions = [layer for layer in self._layers if layer.uses_rotary], torch.arange(length)
            self._rotary_tables = {
                arguments: torch.cat(self._rotary(torch.empty(0), positions[None], *arguments))
                for arguments in {layer.rotary_arguments for layer in layers}
            }
            for layer in layers:
                cos, sin = self._rotary_tables[layer.rotary_arguments]
                set_fields(layer.record, cos=cos, sin=sin, rotary_dim=cos.shape[1])
            self._rotary_length = length

    def _reserve_rows(self, row_count: int) -> None:
        if row_count > self._row_capacity:
            self._row_capacity = 0  # Until all allocations have succeeded.
            self._qkv = torch.empty(row_count, self._qkv_size).numpy()  # NumPy slices it faster.
            self._projected = torch.empty(row_count, self._max_row_size)
            self._attended = torch.empty(row_count, self._attention_size)
            self._panels = Panels(row_count, self._max_row_size, self._num_threads)
            set_fields(self._batch, qkv=self._qkv.ctypes.data, projected=self._projected)
            set_fields(self._batch, attended=self._attended, panels=self._panels.record)
            self._row_capacity = row_count


def _build_chunk_record(chunk: TokenChunk, page_table: Array) -> tuple[int, ...]:
    intervention_fields = (0, 0, 0)
    if intervention := chunk.intervention:
        shifts = 0 if intervention.shifts is None else intervention.shifts.data_ptr()
        intervention_fields = (intervention.gates.data_ptr(), shifts, intervention.start)
    fields = (chunk.first_row, len(chunk.tokens), chunk.start, page_table.ctypes.data, *intervention_fields)
    base_row = chunk.base_chunk.first_row if chunk.base_chunk else 0
    return (*fields, chunk.fork_layer, base_row, chunk.rotary_offset)
