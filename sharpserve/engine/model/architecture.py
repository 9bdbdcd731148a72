"""Reads a model's dimensions from its config, and rejects models that a packed, paged batch can't run."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from sharpserve.errors import StartupError

_ATTENTION_TYPES = {"full_attention", "sliding_attention"}
_RECURRENT_TYPES = {"linear_attention", "conv"}
# Tested against transformers. In other families a mixer may ignore its state when it gets several tokens.
_HYBRID_MODEL_TYPES = {
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "lfm2",
    "lfm2_moe",
    "granitemoehybrid",
}
_FINAL_NORM_NAMES = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "embedding_norm")


def build_unsupported_error(config: Any, reason: str) -> StartupError:
    return StartupError(
        f"The {config.model_type} architecture is not supported: {reason}. "
        "Choose a decoder-only attention model, such as Llama, Mistral, Qwen or Gemma."
    )


@dataclass(frozen=True)
class Architecture:
    num_layers: int
    num_heads: int
    num_kv_heads: int  # This and `head_dim` are the first layer's. See `get_kv_shape`.
    head_dim: int
    sliding_windows: tuple[int | None, ...]  # By layer.
    max_context_length: int
    recurrent_layers: frozenset[int] = frozenset()  # They keep a state of constant size, and no KV.
    short_rope_length: int = 0  # With LongRoPE, the longest sequence that uses the short factors.
    layer_kv_shapes: tuple[tuple[int, int], ...] = ()  # Only if they differ by layer, as in Gemma 4.

    def get_kv_shape(self, layer: int) -> tuple[int, int]:
        """The layer's number of KV heads, and their size."""
        return self.layer_kv_shapes[layer] if self.layer_kv_shapes else (self.num_kv_heads, self.head_dim)

    @property
    def attention_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if layer not in self.recurrent_layers]

    @classmethod
    def from_config(cls, full_config: Any) -> "Architecture":
        config = full_config.get_text_config()
        if full_config.is_encoder_decoder:
            raise build_unsupported_error(config, "it has an encoder")
        if config.model_type.startswith("llama4"):
            raise build_unsupported_error(config, "its attention depends on a token's row in the batch")
        layer_types = getattr(config, "layer_types", None) or []
        recurrent_layers = _find_recurrent_layers(config, layer_types)
        for name in ("num_attention_heads", "max_position_embeddings"):
            if not getattr(config, name, None):
                raise build_unsupported_error(config, f"its config has no {name}")

        window = getattr(config, "sliding_window", None) or None
        windows = [window if layer_type == "sliding_attention" else None for layer_type in layer_types]
        layer_configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
        kv_shapes = tuple(map(_read_kv_shape, layer_configs))
        return cls(
            num_layers=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
            num_kv_heads=kv_shapes[0][0],
            head_dim=kv_shapes[0][1],
            sliding_windows=tuple(windows or [window] * config.num_hidden_layers),
            max_context_length=_get_max_context_length(config),
            recurrent_layers=recurrent_layers,
            short_rope_length=_get_short_rope_length(config),
            layer_kv_shapes=kv_shapes if len(set(kv_shapes)) > 1 else (),
        )


def _read_kv_shape(config: Any) -> tuple[int, int]:
    return (
        getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
    )


def _find_recurrent_layers(config: Any, layer_types: list[str]) -> frozenset[int]:
    supported_types = _ATTENTION_TYPES | (
        _RECURRENT_TYPES if config.model_type in _HYBRID_MODEL_TYPES else set()
    )
    if other_types := sorted(set(layer_types) - supported_types):
        raise build_unsupported_error(
            config, f"its {other_types[0]} layers haven't been verified in a packed batch"
        )
    if layer_types and _ATTENTION_TYPES.isdisjoint(layer_types):
        raise build_unsupported_error(config, "it has no attention layer")
    return frozenset(layer for layer, layer_type in enumerate(layer_types) if layer_type in _RECURRENT_TYPES)


def _get_short_rope_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else 0


def _get_max_context_length(config: Any) -> int:
    """Above this, dynamic RoPE follows the batch's longest position, which couples requests."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        original_length = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        return int(max(config.max_position_embeddings, rope["factor"] * original_length))
    return int(config.max_position_embeddings)


def build_meta_model(config: Any, architecture: Architecture, *, trust_remote_code: bool) -> Any:
    """The model without weights, so that an unsupported structure is rejected before they are downloaded."""
    has_remote_class = AutoModelForCausalLM.__name__ in (getattr(config, "auto_map", None) or {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_remote_class:
        raise build_unsupported_error(config, "transformers has no causal LM class for it")
    with torch.device("meta"):
        hf_model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation="eager", trust_remote_code=trust_remote_code
        )
    find_decoder_layers(hf_model, architecture)
    find_final_norm(hf_model)
    return hf_model


def find_decoder_layers(hf_model: Any, architecture: Architecture) -> nn.ModuleList:
    for module in hf_model.get_decoder().children():
        if isinstance(module, nn.ModuleList) and len(module) == architecture.num_layers:
            return module
    raise build_unsupported_error(hf_model.config, "its decoder layers could not be found")


def find_final_norm(hf_model: Any) -> nn.Module:
    for name in _FINAL_NORM_NAMES:
        if isinstance(norm := getattr(hf_model.get_decoder(), name, None), nn.Module):
            return norm
    raise build_unsupported_error(hf_model.config, "its final norm could not be found")
