"""Finds a model's files, and loads them with transformers. Failures become one-line StartupErrors."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, Conv1D, GenerationConfig
from transformers.utils import logging as transformers_logging
from transformers.utils.quantization_config import Mxfp4Config

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.model.adapter import find_adapter
from sharpserve.engine.model.architecture import Architecture, build_meta_model, find_final_norm
from sharpserve.engine.model.devices import limit_threads_to_cpu_quota, select_devices
from sharpserve.engine.model.hf_config import (
    WRAPPER_KEY_MAPPING,
    WRAPPER_TYPES,
    load_hf_config,
    unwrap_text_config,
)
from sharpserve.engine.model.memory import select_weight_devices
from sharpserve.engine.model.quantization.formats import (
    check_format_flag,
    find_format,
    remove_quantization_config,
)
from sharpserve.engine.model.quantization.state_dict import QuantizedTensors
from sharpserve.engine.model.source import ModelSource
from sharpserve.engine.model.tokenizer_files import load_tokenizer
from sharpserve.engine.model.weight_files import COMPUTE_DTYPES, extend_fingerprint, summarize_weights
from sharpserve.engine.sampling_defaults import load_generation_settings
from sharpserve.errors import StartupError

_HUB_ADVICE = {
    hub_errors.GatedRepoError: "it is gated. Accept its licence on huggingface.co, then set HF_TOKEN",
    hub_errors.RevisionNotFoundError: "it has no such revision. Check --revision",
    hub_errors.RepositoryNotFoundError: "no such directory or Hub model. Check the name, or set HF_TOKEN",
    hub_errors.HFValidationError: "no such directory, and it isn't a Hub name. Check the path",
}

# Tensors that don't affect the text logits, beyond those that transformers itself leaves out of its report.
_UNUSED_TENSORS = re.compile(
    r"""(^|\.)(
        masked_bias | attn\.bias | attention\.bias  # Causal masks that old checkpoints store.
        | [kv]_scale | kv_scale | activation_scale | input_scale  # For FP8 KV caches and activations.
        | mtp(_\w+)? | v_head | value_head  # Multi-token prediction and value heads.
        | visual | (vision|audio)_\w+ | embed_(vision|audio) | multi_modal_projector  # Other modalities.
        | image_newline
    )(\.|$)""",
    re.VERBOSE,
)


class Checkpoint:
    def __init__(self, config: EngineConfig) -> None:
        transformers_logging.disable_progress_bar()
        self.name = config.model
        limit_threads_to_cpu_quota()
        self._devices = select_devices(config.device)
        self.device = self._devices[0]
        self._gpu_utilization = config.gpu_memory_utilization
        self._trust_remote_code = config.trust_remote_code
        source = ModelSource(self.name, config.revision, config.download_dir).find_reachable_source()
        with _translate_load_errors(self.name):
            self._adapter = adapter = find_adapter(source)
        self._source = adapter.base_source.find_reachable_source() if adapter else source
        description = f"{adapter.base_source.name}, the base of {self.name}" if adapter else self.name
        with _translate_load_errors(description):
            full_config = self._load_metadata(config)
        with _translate_load_errors(self.name):
            adapter_fingerprint = adapter and adapter.compute_fingerprint()
        with _translate_load_errors(description):
            self._weight_files = self._source.fetch_weight_files()
            weights = summarize_weights(self._weight_files)
            self._parameter_count = (self._open_quantized_tensors() or weights).count_parameters()
        self.config = unwrap_text_config(full_config, weights.tensors)
        self.fingerprint = weights.fingerprint
        for modification in filter(None, (adapter_fingerprint, config.hf_overrides)):
            self.fingerprint = extend_fingerprint(self.fingerprint, modification)
        stored_dtype = full_config.dtype if full_config.dtype in COMPUTE_DTYPES else weights.infer_dtype()
        if self._format and stored_dtype == torch.float16 and self.device.type == "cpu":
            # The CPU kernels have no float16, and this rounding is small beside the quantization's.
            stored_dtype = torch.bfloat16
        self._dtype = stored_dtype if config.dtype == "auto" else getattr(torch, config.dtype)

    def _load_metadata(self, config: EngineConfig) -> Any:
        """Loads and validates all that needs no weights. Returns the config, with any multimodal wrapper."""
        source, adapter, trust_remote_code = self._source, self._adapter, config.trust_remote_code
        full_config = load_hf_config(source, config.hf_overrides or {}, trust_remote_code=trust_remote_code)
        self._key_mapping = WRAPPER_KEY_MAPPING if full_config.model_type in WRAPPER_TYPES else None
        if adapter and self._key_mapping:
            raise ValueError("an adapter for a multimodal model isn't supported. Merge it with PEFT first")
        self.architecture = Architecture.from_config(full_config)
        if (config.max_model_len or 0) > (max_length := self.architecture.max_context_length):
            raise StartupError(f"--max-model-len can be at most {max_length} for {self.name}.")
        self._format = find_format(full_config, source)
        check_format_flag(config.quantization, self._format)
        text_config = unwrap_text_config(full_config)
        self._meta_model = build_meta_model(
            text_config, self.architecture, trust_remote_code=trust_remote_code
        )
        self._generation_file = source.fetch_optional_file("generation_config.json")
        self.generation_settings = load_generation_settings(config, self._generation_file)
        if adapter and adapter.source.fetch_optional_file("tokenizer_config.json"):
            source = adapter.source
        self.tokenizer = load_tokenizer(source, full_config, config)
        return full_config

    def load_hf_model(self) -> Any:
        """The transformers model with eager attention, which supports every feature of its config."""
        weight_bytes = self._parameter_count * self._dtype.itemsize
        free_bytes = select_weight_devices(weight_bytes, self._devices, self._gpu_utilization)
        free_gb = sum(free_bytes.values()) / 1e9
        out_of_memory = StartupError(
            f"{self.name} needs {weight_bytes / 1e9:.1f} GB for its weights, and {free_gb:.1f} GB are free. "
            "Free some memory, or choose a smaller model or --dtype."
        )
        if weight_bytes > sum(free_bytes.values()):
            raise out_of_memory
        options: dict[str, Any] = {
            "device_map": self.device,
            "dtype": self._dtype,
            "key_mapping": self._key_mapping,
            "attn_implementation": "eager",
            "output_loading_info": True,
        }
        if len(free_bytes) > 1:
            max_memory = {gpu.index: free_bytes[gpu] for gpu in free_bytes}
            options |= {"device_map": "balanced", "max_memory": max_memory}
        with _translate_load_errors(self.name):
            tensors = self._open_quantized_tensors()
            hf_model, report = (
                self._load_dequantized(tensors, **options) if tensors else self._load_pretrained(**options)
            )
        if missing := sorted(report["missing_keys"]):
            raise StartupError(
                f"{self.name} lacks weights, such as {missing[0]}. Choose a causal LM checkpoint."
            )
        if ignored := self._find_ignored_tensors(report["unexpected_keys"]):
            raise StartupError(
                f"{self.name} has tensors that its architecture doesn't use, such as {ignored[0]}, so its "
                "output would be incorrect. Choose an unquantized checkpoint that matches its config."
            )
        if self._adapter:
            with _translate_load_errors(self.name):
                hf_model = self._adapter.merge_into(hf_model)
        if len(free_bytes) > 1:
            if not all(weight.is_cuda for weight in hf_model.parameters()):
                raise out_of_memory  # Layers can't be split, so the last ones were offloaded.
            # The logit lens needs the final norm on the LM head's device. A tied head is on the first GPU.
            output_device = hf_model.get_output_embeddings().weight.device
            add_hook_to_module(find_final_norm(hf_model), AlignDevicesHook(output_device))
        return hf_model.eval().requires_grad_(False)

    def _open_quantized_tensors(self) -> QuantizedTensors | None:
        layout = self._format and self._format.layout
        return QuantizedTensors(self._weight_files, layout) if layout else None

    def _load_pretrained(self, **options: Any) -> Any:
        """Returns the model, and transformers' report of missing and unexpected tensors."""
        with self._source.hide_adapter() as name:
            return AutoModelForCausalLM.from_pretrained(
                name,
                config=copy.deepcopy(self.config),
                trust_remote_code=self._trust_remote_code,
                # Without it, MXFP4 would fetch and run a remote kernel.
                quantization_config=Mxfp4Config(dequantize=True) if self._format else None,
                use_safetensors=True,
                **options,
                **self._source.hub_options,
            )

    def _load_dequantized(self, tensors: QuantizedTensors, **options: Any) -> Any:
        """Like `_load_pretrained`. The Auto class takes no `state_dict`, so this uses the selected class."""
        meta_model, generation_file = self._meta_model, self._generation_file
        config = copy.deepcopy(self.config)
        remove_quantization_config(config)
        has_conv1d = any(isinstance(module, Conv1D) for module in meta_model.modules())
        hf_model, report = type(meta_model).from_pretrained(
            None,
            config=config if isinstance(config, type(meta_model.config)) else config.get_text_config(),
            state_dict=tensors.build_state_dict(self._dtype, has_conv1d=has_conv1d),
            generation_config=generation_file and GenerationConfig.from_pretrained(generation_file.parent),
            **options,
        )
        zero_biases = tensors.find_zero_biases()
        unexpected_names = [name for name in report["unexpected_keys"] if not name.endswith(zero_biases)]
        return hf_model, report | {"unexpected_keys": unexpected_names}

    def _find_ignored_tensors(self, unexpected_names: Iterable[str]) -> list[str]:
        """The tensors that the model didn't load, except those known to be unused."""
        # DeepSeek and GLM store their multi-token prediction modules as further layers.
        config = self.config.get_text_config()
        prediction_layers = tuple(
            f"model.layers.{config.num_hidden_layers + index}."
            for index in range(getattr(config, "num_nextn_predict_layers", None) or 0)
        )
        return sorted(
            name
            for name in unexpected_names
            if not (_UNUSED_TENSORS.search(name) or name.startswith(prediction_layers))
        )


@contextmanager
def _translate_load_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = error.__cause__ or error.__context__
        advice = (text for error_type, text in _HUB_ADVICE.items() if isinstance(cause, error_type))
        reason = next(advice, " ".join(str(error).split()).rstrip("."))
        raise StartupError(f"Can't load {model_name}: {reason}.") from error
