"""A PEFT LoRA adapter, which is merged into its base model at load. An invalid one raises a ValueError."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from sharpserve.engine.model.source import ADAPTER_CONFIG_FILE, ModelSource
from sharpserve.engine.model.weight_files import extend_fingerprint, summarize_weights

logger = logging.getLogger(__name__)

_WEIGHT_FILE = "adapter_model.safetensors"
_METADATA_KEYS = {"base_model_name_or_path", "revision", "peft_version", "inference_mode"}
_UNMERGEABLE_SETTINGS = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_MAX_ERROR_LENGTH = 300  # PEFT lists every tensor that doesn't match.


@dataclass(frozen=True)
class Adapter:
    source: ModelSource
    settings: dict[str, Any]

    @property
    def base_source(self) -> ModelSource:
        name, revision = self.settings["base_model_name_or_path"], self.settings.get("revision")
        return replace(self.source, name=name, revision=revision)

    def compute_fingerprint(self) -> str:
        """Of the tensors and the settings, since `lora_alpha` and others scale the tensors."""
        weights = summarize_weights([self.source.fetch_file(_WEIGHT_FILE)])
        settings = {name: value for name, value in self.settings.items() if name not in _METADATA_KEYS}
        return extend_fingerprint(weights.fingerprint, settings)

    def merge_into(self, hf_model: Any) -> Any:
        from peft import PeftModel  # The import is slow, and only adapters need it.

        embedding, lm_head = hf_model.get_input_embeddings(), hf_model.get_output_embeddings()
        directory = self.source.fetch_file(_WEIGHT_FILE).parent
        try:
            peft_model = PeftModel.from_pretrained(
                hf_model, directory, torch_device="cpu", strict_adapter_check="error"
            )
            wraps_embeddings = (
                hf_model.get_input_embeddings() is not embedding
                or hf_model.get_output_embeddings() is not lm_head
            )
            if wraps_embeddings and lm_head.weight is embedding.weight:
                # Merging into a tied matrix would apply each layer's update to both layers.
                lm_head.weight = nn.Parameter(lm_head.weight.clone())
                hf_model.config.tie_word_embeddings = False
            return peft_model.merge_and_unload(safe_merge=True)
        except (RuntimeError, TypeError, ValueError) as error:
            cause = str(error)[:_MAX_ERROR_LENGTH]
            raise ValueError(f"the adapter can't be merged into {self.base_source.name}: {cause}") from None


def find_adapter(source: ModelSource) -> Adapter | None:
    """None for a full checkpoint. It fetches no weights."""
    if not source.fetch_optional_file(ADAPTER_CONFIG_FILE):
        return None
    if source.has_weights():
        logger.warning("Ignoring %s, since %s has full weights.", ADAPTER_CONFIG_FILE, source.name)
        return None
    settings = source.fetch_optional_json(ADAPTER_CONFIG_FILE) or {}
    if (peft_type := settings.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {peft_type}, and only LORA is supported. Choose a merged model")
    if (task_type := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ValueError(f"its task_type is {task_type}. Choose a CAUSAL_LM adapter")
    if name := next(filter(settings.get, _UNMERGEABLE_SETTINGS), None):
        raise ValueError(f"an adapter with {name} can't be merged. Choose a plain LoRA adapter")
    if not settings.get("base_model_name_or_path"):
        raise ValueError(f"its base model is unknown. Set base_model_name_or_path in {ADAPTER_CONFIG_FILE}")
    return Adapter(source, settings)
