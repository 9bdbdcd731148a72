"""Selects a checkpoint's layout from its config, so that an unsupported one is rejected before a download."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from sharpserve.engine.flag_values import CHECKPOINT_FORMATS
from sharpserve.engine.model.quantization.layouts import AwqLayout, GptqLayout, Layout, ScaledLayout
from sharpserve.engine.model.quantization.weights import BIT_WIDTHS, BlockSize
from sharpserve.engine.model.source import ModelSource

Settings = dict[str, Any]

# Producers that can store their settings in a file of their own, and not in config.json.
_SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# AutoAWQ wraps the activation function of these in a module that divides by further scales.
_AWQ_SCALED_ACTIVATIONS = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2")
_COMPRESSED_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")


class QuantizationFormat(NamedTuple):
    name: str  # A value of `CHECKPOINT_FORMATS`.
    layout: Layout | None  # None for MXFP4, which transformers dequantizes.


def find_format(config: Any, source: ModelSource) -> QuantizationFormat | None:
    """None for an unquantized checkpoint."""
    if (settings := _find_settings(config, source)) is None:
        return None
    method = str(settings.get("quant_method", "an unnamed format"))
    try:
        layout = _select_layout(method, settings, config.model_type)
        return QuantizationFormat(CHECKPOINT_FORMATS[method], layout)
    except (AttributeError, KeyError, TypeError) as error:
        problem = f"its quantization_config is malformed ({error!r})"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"its weights are quantized with {method}, and {problem}. Choose another checkpoint")


def check_format_flag(flag: str | None, actual: QuantizationFormat | None) -> None:
    """As in vLLM, a `--quantization` that names a checkpoint format must match the checkpoint."""
    if flag in CHECKPOINT_FORMATS and CHECKPOINT_FORMATS[flag] != (actual and actual.name):
        state = f"quantized with {actual.name}" if actual else "not quantized"
        raise ValueError(
            f"--quantization is {flag}, and its weights are {state}. Omit it, or use int8 to quantize at load"
        )


def remove_quantization_config(config: Any) -> None:
    """Makes transformers load the dequantized tensors as an ordinary checkpoint."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def _find_settings(config: Any, source: ModelSource) -> Settings | None:
    # Early compressed-tensors releases write the second name, and MLX the third.
    for name in ("quantization_config", "compression_config", "quantization"):
        for part in (config, config.get_text_config()):
            if isinstance(settings := getattr(part, name, None), dict) and settings:
                return settings
    for file_name, method in _SETTINGS_FILES.items():
        if settings := source.fetch_optional_json(file_name):
            return {"quant_method": method} | settings
    return None


def _select_layout(method: str, settings: Settings, model_type: str) -> Layout | None:
    match method:
        case "mxfp4" if model_type == "gpt_oss":
            return None
        case "fp8" | "fbgemm_fp8":
            _check_setting(settings, "weight_scale_semantics", [None, "multiplier"])  # GPTQModel's.
            block_size = settings.get("weight_block_size")
            return ScaledLayout(_parse_block_sizes([block_size] if block_size else []))
        case "modelopt":
            algorithms = ("fp8", "fp8_per_channel_per_token")
            _check_setting(settings.get("quantization", settings), "quant_algo", algorithms)
            return ScaledLayout()
        case "compressed-tensors":
            return _select_compressed_layout(settings)
        case "awq":
            return _select_awq_layout(settings, model_type)
        case "gptq":
            return _select_gptq_layout(settings)
    raise ValueError("only FP8, AWQ, GPTQ, compressed-tensors and GPT-OSS's MXFP4 are supported")


def _select_compressed_layout(settings: Settings) -> Layout:
    _check_setting(settings.get("sparsity_config") or {}, "format", [None, "dense"])
    if settings.get("transform_config"):
        raise ValueError("a transform_config isn't supported")
    block_sizes = []
    for group in settings.get("config_groups", {}).values():  # A checkpoint that is only pruned has none.
        if not (weights := group.get("weights")):
            continue
        _check_setting(group if group.get("format") else settings, "format", _COMPRESSED_FORMATS)
        _check_setting(weights, "type", ["int", "float"])
        _check_setting(weights, "num_bits", BIT_WIDTHS if weights["type"] == "int" else [8])
        _check_setting(weights, "strategy", [None, "tensor", "channel", "group", "block"])
        if weights.get("strategy") == "block":
            block_sizes.append(weights["block_structure"])
        elif weights.get("group_size") not in (None, -1):
            block_sizes.append((1, weights["group_size"]))
    return ScaledLayout(_parse_block_sizes(block_sizes))


def _select_awq_layout(settings: Settings, model_type: str) -> Layout:
    if model_type in _AWQ_SCALED_ACTIVATIONS:
        raise ValueError(f"the scaled activation functions of {model_type} aren't supported")
    settings = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")} | settings
    _check_setting(settings, "bits", [4])
    _check_setting(settings, "zero_point", [None, True])
    _check_setting(settings, "rotation", [None])
    for name in ("version", "format", "checkpoint_format"):
        _check_setting(settings, name, [None, "gemm"])
    if settings.get("backend") == "llm-awq":
        raise ValueError("the backend llm-awq isn't supported")
    return AwqLayout(_parse_group_sizes([settings]))


def _select_gptq_layout(settings: Settings) -> Layout:
    # GPTQModel's `dynamic` overrides the settings of the modules that match its patterns.
    variants = [settings, *(settings | (item or {}) for item in (settings.get("dynamic") or {}).values())]
    for variant in variants:
        _check_setting(variant, "bits", BIT_WIDTHS)
        _check_setting(variant, "pack_dtype", [None, "int32"])
        _check_setting(variant, "is_marlin_format", [None, False])
        for name in ("rotation", "adapter"):
            _check_setting(variant, name, [None])
    format_key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = _check_setting(settings, format_key, [None, "gptq", "gptq_v2"])
    is_symmetric = all(variant.get("sym") for variant in variants)
    return GptqLayout(_parse_group_sizes(variants), version != "gptq_v2", is_symmetric)


def _check_setting(settings: Settings, name: str, supported_values: Collection[object]) -> object:
    """Returns the value, in lower case if it is a string. None stands for a missing value."""
    value = settings.get(name)
    if (normalized := value.lower() if isinstance(value, str) else value) not in supported_values:
        expected = " or ".join(str(item) for item in supported_values if item is not None) or "unset"
        raise ValueError(f"its {name} is {value}, which must be {expected}")
    return normalized


def _parse_group_sizes(variants: Iterable[Settings]) -> frozenset[BlockSize]:
    """A `group_size` of -1 gives each row one scale."""
    return _parse_block_sizes((1, item["group_size"]) for item in variants if item["group_size"] != -1)


def _parse_block_sizes(sizes: Iterable[Any]) -> frozenset[BlockSize]:
    block_sizes = frozenset(map(tuple, sizes))
    for size in block_sizes:
        if len(size) != 2 or not all(isinstance(length, int) and length > 0 for length in size):
            raise ValueError(f"its group or block size {list(size)} must be two positive integers")
    return block_sizes
