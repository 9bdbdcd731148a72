"""How each family's decoder differs from Llama's, as data that the fused backends read."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class LayerStructure:
    """The defaults describe Llama. A name refers to an attribute of the transformers modules.

    A layer has an attention block and a gated MLP block. Each adds this to the hidden state `h`:
    `residual_scale * output_norm(block(input_norm(h)))`. All norms are RMS norms, and None omits one.
    """

    attention_input_norm: str | None = "input_layernorm"
    attention_output_norm: str | None = None
    mlp_input_norm: str | None = "post_attention_layernorm"
    mlp_output_norm: str | None = None
    norm_weight_offset: float = 0  # It is added to the stored weight of every norm.
    is_qk_norm_per_head: bool = True  # Otherwise `q_norm` and `k_norm` each span all heads.
    qkv_projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up_projections: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "silu"
    rotary_flag: str | None = None  # Of the attention module. Where it is false, positions aren't encoded.
    has_rotary_by_layer_type: bool = False
    residual_scale: str | None = None  # Of the layer.
    embedding_scale: str | None = None  # Of the decoder.

    def uses_rotary(self, hf_layer: Any) -> bool:
        return self.rotary_flag is None or bool(getattr(hf_layer.self_attn, self.rotary_flag))

    def get_residual_scale(self, hf_layer: Any) -> float:
        return getattr(hf_layer, self.residual_scale) if self.residual_scale else 1.0

    def get_embedding_scale(self, decoder: Any, dtype: torch.dtype) -> float:
        """Gemma stores it as a tensor, which it rounds to the weights' `dtype`."""
        scale = attrgetter(self.embedding_scale)(decoder) if self.embedding_scale else 1.0
        return float(scale.to(dtype) if isinstance(scale, Tensor) else scale)


LLAMA = LayerStructure()
SMOLLM3 = LayerStructure(rotary_flag="use_rope")

_STRUCTURES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "smollm3": SMOLLM3,
    "phi3": LayerStructure(qkv_projections=("qkv_proj",), gate_up_projections=("gate_up_proj",)),
    "granite": LayerStructure(residual_scale="residual_multiplier", embedding_scale="embedding_multiplier"),
    "gemma3_text": LayerStructure(
        attention_output_norm="post_attention_layernorm",
        mlp_input_norm="pre_feedforward_layernorm",
        mlp_output_norm="post_feedforward_layernorm",
        norm_weight_offset=1,
        has_rotary_by_layer_type=True,
        embedding_scale="embed_tokens.embed_scale",
    ),
    "olmo2": LayerStructure(
        attention_input_norm=None,
        attention_output_norm="post_attention_layernorm",
        mlp_input_norm=None,
        mlp_output_norm="post_feedforward_layernorm",
        is_qk_norm_per_head=False,
    ),
}


def get_layer_structure(full_config: Any) -> LayerStructure | None:
    """None if a `LayerStructure` can't describe the model's layers."""
    config = full_config.get_text_config()
    if (structure := _STRUCTURES.get(config.model_type)) is None:
        return None
    return replace(structure, activation=getattr(config, "hidden_activation", None) or config.hidden_act)
