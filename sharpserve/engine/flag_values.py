"""Parses the values of engine flags. Files are read here, so that only the first process needs them."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}

# From each `quant_method` of a config.json, and each of vLLM's names for `--quantization`, to the format.
CHECKPOINT_FORMATS = {
    **{name: name for name in ("awq", "gptq", "fp8", "compressed-tensors", "modelopt", "mxfp4")},
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "fbgemm_fp8": "fp8",
}


def parse_dtype(value: object) -> str:
    name = str(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def check_quantization(value: object) -> object:
    if value not in (None, "int8", *CHECKPOINT_FORMATS):
        raise ValueError(f"It must be int8, or the checkpoint's format: {', '.join(CHECKPOINT_FORMATS)}")
    return value


def parse_token_count(value: object) -> object:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. auto and -1 select the default."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value)):
        return int(Decimal(match[1]) * _MULTIPLIERS[match[2]])
    return None if str(value) in ("auto", "-1") else value


def parse_json_object(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"It must be a JSON object ({error})") from None


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"Can't read {path}: {error.strerror}") from None
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise ValueError(f"{path} isn't a JSON object. Correct or delete it")
    return values


def read_chat_template(value: str | None) -> str | None:
    """`value` is a Jinja template, or the path of one."""
    if value is None or _is_template(value):
        return value
    try:
        template = Path(value).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"Can't read {value}: {error.strerror}. Give a Jinja file, or its text") from None
    if not _is_template(template) or Path(value).suffix == ".json":
        raise ValueError(f"{value} isn't a Jinja template")
    return template


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def read_generation_config(value: object) -> object:
    if not isinstance(value, str) or value in ("auto", "vllm"):
        return value
    return read_json_object(Path(value).expanduser() / "generation_config.json")
