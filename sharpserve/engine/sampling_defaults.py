"""The sampling parameters that a model's generation_config.json sets for requests that omit them."""

import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from sharpserve.engine.config import EngineConfig
from sharpserve.engine.flag_values import read_json_object
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)


class SamplingDefaults(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)


class GenerationSettings(SamplingDefaults):
    max_new_tokens: int | None = Field(default=None, ge=1)  # Limits every request.
    eos_token_id: NonNegativeInt | list[NonNegativeInt] = []  # In addition to the model's.

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        return SamplingDefaults(**self.model_dump(include=set(SamplingDefaults.model_fields)))

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset(self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id])


def load_generation_settings(config: EngineConfig, model_file: Path | None) -> GenerationSettings:
    """Reads `model_file` directly, so that only the values which it sets count, and none of transformers'."""
    overrides = config.override_generation_config or {}
    if unknown_names := sorted(overrides.keys() - GenerationSettings.model_fields.keys()):
        raise StartupError(
            f"--override-generation-config can't set {unknown_names[0]}. "
            f"Its keys are: {', '.join(GenerationSettings.model_fields)}."
        )
    values: dict[str, Any] = {}
    origin = "--generation-config"
    if isinstance(config.generation_config, dict):
        values = config.generation_config
    elif config.generation_config == "auto" and model_file:
        origin, stored_values = f"the {model_file.name} of {config.model}", read_json_object(model_file)
        values = {name: stored_values.get(name) for name in SamplingDefaults.model_fields}
    try:
        settings = GenerationSettings.model_validate(
            {name: value for name, value in (values | overrides).items() if value is not None}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        origin = "--override-generation-config" if problem["loc"][0] in overrides else origin
        raise StartupError(f"{problem['loc'][0]} in {origin}: {problem['msg']}.") from None
    if settings.model_fields_set:
        logger.info("Sampling defaults: %s", settings.model_dump(exclude_unset=True))
    return settings
