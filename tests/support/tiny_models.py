"""Tiny models with random weights, one for each family, saved as model directories."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_ROPE_LENGTH = 50

_BASE_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # Large enough that attention, windows and methods all matter.
}
_WINDOW = {"sliding_window": 40}
_ALTERNATING = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts_per_tok": 2}

# Config overrides by family. With a `LayerStructure`, a head_dim divisible by 32 selects the fused backend.
FAMILIES = {
    "llama": {"vocab_size": 32000, "head_dim": 64},
    "mistral": {"head_dim": 128, "tie_word_embeddings": True, **_WINDOW},
    "qwen2": {"head_dim": 64, "num_key_value_heads": 1, "use_sliding_window": True, **_ALTERNATING},
    "qwen3": {"head_dim": 64, "num_key_value_heads": 4},
    "smollm3": {"head_dim": 64, "no_rope_layer_interval": 2},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "use_sliding_window": True,
        **_ALTERNATING,
        **_EXPERTS,
    },
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, **_EXPERTS},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, **_ALTERNATING},
    "gemma3_text": {"head_dim": 64, "query_pre_attn_scalar": 48, **_ALTERNATING},
    "gemma4_text": {
        "head_dim": 16,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 300,
        "final_logit_softcapping": 3.0,
        **_ALTERNATING,
    },
    "phi3": {"original_max_position_embeddings": 512, **_WINDOW},
    "phi4_mini": {"model_type": "phi3", "head_dim": 128, "partial_rotary_factor": 0.75},
    "olmo": {},
    "olmo2": {"head_dim": 96},
    "gpt2": {"num_key_value_heads": 4},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, **_ALTERNATING, **_EXPERTS},
    "granite": {
        "head_dim": 32,
        "residual_multiplier": 0.6,
        "mlp_bias": True,
        "logits_scaling": 0.5,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 2.0,
    },
    "cohere": {"logit_scale": 0.7},
}


def _build_byte_tokenizer():
    """One token for each byte, after an EOS."""
    vocabulary = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def save_tiny_model(family, directory, *, use_real_tokenizer=False, seed=0, **overrides):
    """Returns `directory` as a string. `use_real_tokenizer` selects SmolLM2's tokenizer and chat template."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM) if use_real_tokenizer else _build_byte_tokenizer()
    settings = _BASE_CONFIG | {"vocab_size": 300} | FAMILIES.get(family, {})
    if use_real_tokenizer:
        settings["vocab_size"] = len(tokenizer)
    settings |= dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id) | {
        "pad_token_id": None
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**{"model_type": family} | settings | overrides)
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms start as ones and biases as zeros, which would hide bugs.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def save_long_rope_model(directory):
    """Like Phi-4-mini, with a context of 512 tokens and short factors up to `SHORT_ROPE_LENGTH`."""
    rope = {"rope_type": "longrope", "short_factor": [1.1] * 12, "long_factor": [4.0] * 12}
    settings = {"num_hidden_layers": 3, "original_max_position_embeddings": SHORT_ROPE_LENGTH}
    return save_tiny_model(
        "phi4_mini", directory, hidden_size=128, head_dim=32, rope_parameters=rope, **settings
    )
