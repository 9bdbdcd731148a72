"""Tiny hybrid models with random weights. Layers 1 and 3 have attention, and the others are recurrent."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.support.tiny_models import save_tiny_model

_LINEAR_LAYERS = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONV_LAYERS = {"layer_types": ["conv", "full_attention"] * 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = _LINEAR_LAYERS | {
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA_NET_MOE = _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32}

HYBRID_FAMILIES = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET_MOE,
    "qwen3_next": _DELTA_NET_MOE,
    "lfm2": _CONV_LAYERS,
    "lfm2_moe": _CONV_LAYERS | _EXPERTS | {"num_dense_layers": 1},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"] * 2,  # As in the published configs.
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "logits_scaling": 0.5,
        "residual_multiplier": 0.6,
    },
}


def save_hybrid_model(family, directory, **overrides):
    """Returns `directory` as a string."""
    save_tiny_model(family, directory, **HYBRID_FAMILIES[family] | overrides)
    path = Path(directory) / "model.safetensors"
    # At their initial decay rates, states would vanish within a few tokens, which would hide bugs.
    tensors = {name: value - 6 * name.endswith("A_log") for name, value in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    return str(directory)
