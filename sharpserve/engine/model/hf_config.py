"""Builds the transformers config of the model to serve: with overrides, and without a multimodal wrapper."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from sharpserve.engine.model.source import ModelSource
from sharpserve.errors import StartupError

# transformers has no causal LM class for these. On text, their output is exactly their text model's.
WRAPPER_TYPES = ("mistral3", "llava", "llava_next", "llava_onevision", "internvl")
# From a wrapper's tensor names, in either of its stored layouts, to the text model's.
WRAPPER_KEY_MAPPING = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.": "model.",
    r"^model\.language_model\.": "model.",
}
_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta"}


def load_hf_config(source: ModelSource, overrides: Mapping[str, Any], *, trust_remote_code: bool) -> Any:
    config = AutoConfig.from_pretrained(
        source.name, trust_remote_code=trust_remote_code, **source.hub_options
    )
    if not overrides:
        return config
    # Overriding the stored values, and not the attributes, also updates what the config derives from them.
    stored_values, _ = PreTrainedConfig.get_config_dict(source.name, **source.hub_options)
    try:
        values = _apply_overrides(config, stored_values, copy.deepcopy(dict(overrides)))
        return type(config).from_dict(values, name_or_path=source.name)
    except Exception as error:  # The validators of configs raise many types.
        raise StartupError(f"--hf-overrides: {' '.join(str(error).split()).rstrip('.')}.") from error


def _apply_overrides(config: Any, stored_values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    values = dict(stored_values)
    if rope_overrides := {name: overrides.pop(name) for name in _ROPE_KEYS & overrides.keys()}:
        _check_config_key(config, "rope_parameters")
        values.pop("rope_scaling", None)  # It would take precedence.
        values["rope_parameters"] = _override_rope_parameters(config.rope_parameters, rope_overrides)
    for name, value in overrides.items():
        _check_config_key(config, name)
        if isinstance(sub_config := getattr(config, name), PreTrainedConfig):
            value = _apply_overrides(sub_config, values.get(name) or {}, value)
        values[name] = value
    return values


def _check_config_key(config: Any, name: str) -> None:
    if name in ("architectures", "model_type", "auto_map"):
        raise ValueError(f"{name} can't be overridden. Choose a causal LM checkpoint")
    if not hasattr(config, name):
        advice = "Put it in text_config" if hasattr(config.get_text_config(), name) else "Check the name"
        raise ValueError(f"The {config.model_type} config has no {name}. {advice}")


def _override_rope_parameters(parameters: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A new scaling replaces the old one, but keeps the base frequency and the rotated fraction."""
    scaling = overrides.get("rope_parameters", overrides.get("rope_scaling", parameters)) or {}
    if layer_types := [name for name, value in parameters.items() if isinstance(value, dict)]:
        if "rope_theta" in overrides or not scaling.keys() <= parameters.keys():
            raise ValueError(f"This model's rope_parameters must be given for {' or '.join(layer_types)}")
        return parameters | {
            name: _override_rope_parameters(parameters[name], {"rope_parameters": value})
            for name, value in scaling.items()
        }
    kept = {name: parameters[name] for name in ("rope_theta", "partial_rotary_factor") if name in parameters}
    return kept | scaling | {name: overrides[name] for name in overrides.keys() & {"rope_theta"}}


def unwrap_text_config(config: Any, tensor_names: Iterable[str] = ()) -> Any:
    """The config of a wrapper's text model. Its embeddings are tied only if no LM head is stored."""
    if config.model_type not in WRAPPER_TYPES:
        return config
    text_config = copy.deepcopy(config.get_text_config())
    has_lm_head = any(name.endswith("lm_head.weight") for name in tensor_names)
    is_tied = getattr(config, "tie_word_embeddings", False) or text_config.tie_word_embeddings
    text_config.tie_word_embeddings = is_tied and not has_lm_head
    if quantization_config := getattr(config, "quantization_config", None):
        text_config.quantization_config = quantization_config
    return text_config
