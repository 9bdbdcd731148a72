"""Weight, byte and operation counts of a Llama-style model in bfloat16."""

from transformers import PreTrainedConfig

from sharpserve.engine.model.architecture import Architecture


def _get_head_dim(config: PreTrainedConfig) -> int:
    return Architecture.from_config(config).head_dim


def count_layer_weights(config: PreTrainedConfig) -> int:
    attention_size = 2 * (config.num_attention_heads + config.num_key_value_heads) * _get_head_dim(config)
    return config.num_hidden_layers * config.hidden_size * (attention_size + 3 * config.intermediate_size)


def count_lm_head_weights(config: PreTrainedConfig) -> int:
    return config.vocab_size * config.hidden_size


def count_attention_flops(config: PreTrainedConfig, context_length: int) -> int:
    """For one query token."""
    return 4 * config.num_hidden_layers * config.num_attention_heads * _get_head_dim(config) * context_length


def count_step_bytes(config: PreTrainedConfig, context_length: int) -> int:
    """What one decode step must read: the layers' weights, the LM head, and the keys and values."""
    kv_count = (
        2 * config.num_hidden_layers * config.num_key_value_heads * _get_head_dim(config) * context_length
    )
    return 2 * (count_layer_weights(config) + count_lm_head_weights(config) + kv_count)


def count_prefill_flops(config: PreTrainedConfig, length: int) -> int:
    """The layers' matrix products, the entropy vector's projection, and causal attention."""
    weight_count = count_layer_weights(config) + count_lm_head_weights(config)
    return length * (2 * weight_count + count_attention_flops(config, length) // 2)
