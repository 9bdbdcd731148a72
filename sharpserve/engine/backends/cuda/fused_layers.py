"""Runs a Llama-style model on GPUs: four matrix products a layer, with Triton kernels between them."""

from typing import Any

import torch
from torch import Tensor, nn

from sharpserve.engine.backends.cuda.kernels import pointwise
from sharpserve.engine.backends.hidden_states import LayerRecorder
from sharpserve.engine.backends.reference.attention import AttentionMetadata
from sharpserve.engine.model.architecture import Architecture
from sharpserve.engine.model.layer_structure import LLAMA, SMOLLM3, LayerStructure, get_layer_structure


def can_fuse(hf_model: Any, architecture: Architecture) -> bool:
    is_implemented = get_layer_structure(hf_model.config) in (LLAMA, SMOLLM3)
    return is_implemented and architecture.head_dim in (16, 32, 64, 128, 256)


class MergedLinear:
    """Several modules that read the same input, as one matmul. They keep views of the merged weight.

    A single module is copied too. Otherwise it would fragment the memory that the others have freed.
    """

    def __init__(self, *linears: nn.Linear) -> None:
        self._weight = torch.cat([linear.weight for linear in linears])
        self._bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        views = self._weight.split([linear.out_features for linear in linears])
        for linear, view in zip(linears, views, strict=True):
            linear.weight = nn.Parameter(view, requires_grad=False)

    def __call__(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self._weight, self._bias)


class FusedLayer:
    def __init__(self, hf_layer: Any, structure: LayerStructure) -> None:
        self._hf_layer, self._uses_rotary = hf_layer, structure.uses_rotary(hf_layer)
        attention, mlp = hf_layer.self_attn, hf_layer.mlp
        self._qkv = MergedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._output = MergedLinear(attention.o_proj)
        self._gate_up = MergedLinear(mlp.gate_proj, mlp.up_proj)
        self._down = MergedLinear(mlp.down_proj)

    def __call__(
        self,
        hidden: Tensor,
        update: Tensor,
        cos_sin: list[Tensor],
        metadata: AttentionMetadata,
        record_layer: LayerRecorder,
    ) -> tuple[Tensor, Tensor]:
        """The input is `hidden + update`, and so is the output: the next norm adds them as it reads them."""
        hf_layer, attention = self._hf_layer, self._hf_layer.self_attn
        layer = attention.layer_idx
        hidden, normed = pointwise.add_and_normalize(hidden, update, hf_layer.input_layernorm)
        record_layer(layer, hidden)
        (keys, values), row_slots = metadata.kv_cache[layer], metadata.get_slots(layer)
        if not self._uses_rotary:
            cos_sin = [torch.ones_like(cos_sin[0]), torch.zeros_like(cos_sin[1])]  # A rotation by 0.
        queries = pointwise.rotate_and_store(self._qkv(normed), cos_sin, row_slots, keys, values, attention)
        attended = metadata.attend(layer, queries, attention.scaling, None, None).flatten(1)
        update = self._output(attended)
        hidden, normed = pointwise.add_and_normalize(hidden, update, hf_layer.post_attention_layernorm)
        return hidden, self._down(pointwise.apply_swiglu(self._gate_up(normed)))


class FusedDecoder:
    def __init__(self, hf_model: Any) -> None:
        self._decoder = hf_model.get_decoder()
        structure = get_layer_structure(hf_model.config)
        assert structure is not None
        self._layers = [FusedLayer(layer, structure) for layer in self._decoder.layers]

    def __call__(self, metadata: AttentionMetadata, record_layer: LayerRecorder) -> None:
        hidden = self._decoder.embed_tokens(metadata.tokens)
        cos_sin = [table.contiguous() for table in self._decoder.rotary_emb(hidden, metadata.positions[None])]
        update = torch.zeros_like(hidden)
        for layer, device in zip(self._layers, metadata.kv_cache.layer_devices, strict=True):
            hidden, update, *cos_sin = (tensor.to(device) for tensor in (hidden, update, *cos_sin))
            hidden, update = layer(hidden, update, cos_sin, metadata, record_layer)
        norm = self._decoder.norm
        hidden, update = hidden.to(norm.weight.device), update.to(norm.weight.device)
        _, final = pointwise.add_and_normalize(hidden, update, norm)
        record_layer(len(self._layers), final)
