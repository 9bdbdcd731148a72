"""The settings that an engine is built from."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue

from sharpserve.engine import flag_values

MAX_TOKEN_SEQUENCES_PER_REQUEST = 2
NO_DRAFT_MODEL = "none"

# The command line passes a field that has a `BeforeValidator` as a string.
DType = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(flag_values.parse_dtype)]
Quantization = Annotated[str | None, BeforeValidator(flag_values.check_quantization)]
TokenLimit = Annotated[Annotated[int, Field(ge=2)] | None, BeforeValidator(flag_values.parse_token_count)]
JsonObject = Annotated[dict[str, JsonValue] | None, BeforeValidator(flag_values.parse_json_object)]
ChatTemplateText = Annotated[str | None, AfterValidator(flag_values.read_chat_template)]
GenerationConfigSource = Annotated[
    Literal["auto", "vllm"] | dict[str, Any], BeforeValidator(flag_values.read_generation_config)
]


class EngineConfig(BaseModel):
    model: str = Field(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        description="The Hugging Face name or directory of a model or a LoRA adapter.",
    )
    revision: str | None = Field(None, description="The model's branch, tag or commit.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    download_dir: str | None = Field(None, description="Where downloads go (the Hugging Face cache).")
    hf_overrides: JsonObject = Field(None, description="A JSON object of values that override config.json.")
    chat_template: ChatTemplateText = Field(
        None, description="A Jinja file, or its text, that replaces the model's chat template."
    )
    generation_config: GenerationConfigSource = Field(
        "auto",
        description="The sampling defaults: auto (the model's), vllm (neutral), or a directory that has a "
        "generation_config.json.",
    )
    override_generation_config: JsonObject = Field(
        None, description="A JSON object of values that override --generation-config."
    )
    seed: int | None = Field(None, description="Seeds the requests that have no seed, in order of arrival.")
    dtype: DType = Field(
        "auto", description="Of the weights and the KV cache: bfloat16, float16, float32 or auto (as stored)."
    )
    device: str = Field(
        "auto", description="A torch device. auto is as many GPUs as the model needs, or else the CPU."
    )
    quantization: Quantization = Field(
        None,
        description="int8 multiplies 8-bit weights by 8-bit activations, on a CPU. awq, gptq, fp8 or "
        "compressed-tensors requires a checkpoint of that format.",
    )
    kernels: bool = Field(True, description="Use the fast CPU or GPU kernels where they can run.")
    enforce_eager: bool = Field(False, description="On a GPU, use neither CUDA graphs nor Triton kernels.")
    decoding: str | None = Field(None, description="The method for requests that specify none (activation).")
    max_model_len: TokenLimit = Field(None, description="The longest prompt plus output, in tokens.")
    max_num_seqs: int | None = Field(
        None, ge=1, description="The maximum number of sequences that decode in one step (CPU 64, GPU 256)."
    )
    max_num_batched_tokens: int | None = Field(
        None, ge=1, description="The maximum number of prompt tokens in one forward pass (CPU 512, GPU 8192)."
    )
    interleaved_prefill_tokens: int | None = Field(
        None,
        ge=1,
        description="The same limit in a step that also decodes (CPU 64, GPU 8192).",
    )
    speculative_model: str | None = Field(
        None,
        description="A small model with the same vocabulary that proposes draft tokens, or none "
        "(the one in the model's profile).",
    )
    speculative_rows: int | None = Field(
        None,
        ge=0,
        le=16,
        description="On the fused kernels, the most rows in a step that has draft tokens (CPU 16, GPU 8). "
        "0 turns speculative decoding off.",
    )
    overlap_scheduling: bool | None = Field(
        None, description="Queue each forward pass before the previous step's tokens arrive (on for a GPU)."
    )
    kv_cache_tokens: int | None = Field(
        None, ge=1, description="The KV pool's size in tokens. By default it is sized from free memory."
    )
    gpu_memory_utilization: float = Field(
        0.9,
        gt=0,
        lt=1,
        description="The fraction of each GPU's memory that is in use once the caches are full.",
    )
    entropy_cache_bytes: int = Field(128 * 2**20, ge=0, description="The entropy cache's size in bytes.")
    profile_dir: str | None = Field(None, description="Where model profiles are stored.")

    def get_max_num_seqs(self, *, use_gpu: bool) -> int:
        """For callers outside the engine's process, which have no `BackendCapabilities`."""
        return self.max_num_seqs or (256 if use_gpu else 64)
