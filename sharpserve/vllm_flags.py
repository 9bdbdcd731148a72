"""vLLM's flags that aren't settings of sharpserve, for both the command line and `LLM`."""

import re
from typing import NamedTuple

from sharpserve.errors import StartupError

_ANY, _NONE, _SWITCH = "(?s).*", "(?!)", "True|False"


class VllmFlag(NamedTuple):
    accepted_values: str  # A regular expression for the values that describe what sharpserve does anyway.
    advice: str = ""  # The error message for any other value.

    @property
    def takes_value(self) -> bool:
        """False also for a flag that is always rejected, since its value is never read."""
        return self.accepted_values not in ("True", _SWITCH, _NONE)


_REASONING_PARSERS = "deepseek_r1|deepseek_v3|qwen3|glm45|mistral|openai_gptoss|gemma4"
_FLAG_GROUPS = {
    "enable_auto_tool_choice": VllmFlag("True", 'To disable tool calls, send tool_choice: "none"'),
    "tool_call_parser": VllmFlag(_ANY),  # The format is detected from the chat template.
    "enable_reasoning": VllmFlag("True", "Reasoning is always returned in reasoning_content. Omit it"),
    "reasoning_parser": VllmFlag(_REASONING_PARSERS, "Omit it to get other reasoning formats in content"),
    "tool_parser_plugin reasoning_parser_plugin": VllmFlag(_NONE, "Formats follow --chat-template"),
    "chat_template_content_format": VllmFlag("auto|string", "Templates get each content as a string"),
    "default_chat_template_kwargs": VllmFlag(_NONE, "Send chat_template_kwargs, or use --chat-template"),
    "guided_decoding_backend": VllmFlag("auto|guidance", "Structured output always uses llguidance"),
    "enable_prefix_caching": VllmFlag("True", "To prevent reuse, send a unique cache_salt in each request"),
    "enable_chunked_prefill": VllmFlag("True", "Raise --interleaved-prefill-tokens for larger chunks"),
    "tensor_parallel_size pipeline_parallel_size": VllmFlag(
        "1", "Omit it: --device auto splits the layers over as many GPUs as the model needs"
    ),
    "data_parallel_size": VllmFlag("1", "Use --replicas"),
    "distributed_executor_backend": VllmFlag("mp|uni", "For Ray, use --replicas and --ray-address"),
    "speculative_config num_speculative_tokens": VllmFlag(
        _NONE,
        "Give its model to --speculative-model. N-gram drafts are on by default, and the draft length is "
        "adaptive, within --speculative-rows",
    ),
    "compilation_config": VllmFlag(_NONE, "Omit it, or use --enforce-eager or --no-kernels"),
    "kv_cache_dtype": VllmFlag("auto", "The KV cache has the data type of --dtype"),
    "kv_cache_memory_bytes num_gpu_blocks_override": VllmFlag(_NONE, "Use --kv-cache-tokens"),
    "block_size": VllmFlag("32", "A KV page always has 32 tokens"),
    "swap_space": VllmFlag(_ANY),  # A preempted request is recomputed.
    "cpu_offload_gb": VllmFlag("0|0.0", "Use more GPUs, or --device cpu"),
    "load_format": VllmFlag(
        "auto|hf|safetensors", "Weights are read from safetensors in transformers' layout"
    ),
    "config_format tokenizer_mode": VllmFlag("auto|hf", "Omit it to read the model's transformers files"),
    "tokenizer tokenizer_revision": VllmFlag(_NONE, "Put the tokenizer's files in the model's directory"),
    "rope_scaling rope_theta": VllmFlag(_NONE, "Set rope_parameters in --hf-overrides"),
    "enable_lora lora_modules max_loras max_lora_rank": VllmFlag(_NONE, "Give one adapter as the model"),
    "task runner": VllmFlag("auto|generate", "Only text generation is served"),
    "limit_mm_per_prompt": VllmFlag(_ANY),  # Images and audio are always rejected.
    "language_model_only disable_log_requests disable_log_stats": VllmFlag(_SWITCH),
    "enable_prompt_tokens_details disable_custom_all_reduce": VllmFlag(_SWITCH),
    "enable_log_requests disable_uvicorn_access_log": VllmFlag(_NONE, "Use --log-level"),
    "ssl_keyfile ssl_certfile": VllmFlag(_NONE, "Terminate TLS in a proxy"),
    "hf_token": VllmFlag(_NONE, "Set the variable HF_TOKEN"),
    "config": VllmFlag(_NONE, "Give the settings as flags, or as SHARPSERVE_<NAME> variables"),
}
VLLM_FLAGS = {name: flag for names, flag in _FLAG_GROUPS.items() for name in names.split()}

# Other spellings of a flag on the command line.
FLAG_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "--uvicorn-log-level": "--log-level",
    "--async-scheduling": "--overlap-scheduling",
    "--no-async-scheduling": "--no-overlap-scheduling",
}


def check_vllm_flag(name: str, value: object, spelling: str) -> None:
    """`name` is a key of `VLLM_FLAGS`, and `spelling` is how the user wrote it."""
    flag = VLLM_FLAGS[name]
    if re.fullmatch(flag.accepted_values, str(value)):
        return
    if flag.accepted_values == _NONE or value is False:
        problem = "isn't supported"
    else:
        problem = f"must be {flag.accepted_values.replace('|', ' or ')}"
    raise StartupError(" ".join(f"{text}." for text in (f"{spelling} {problem}", flag.advice) if text))
