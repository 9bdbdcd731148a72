"""The parts that several request bodies share."""

import hashlib
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import to_json

from sharpserve.engine.sampling_defaults import SamplingDefaults
from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or every invalid item would allocate an error object.
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
TokenCount = Annotated[int, Field(ge=0, lt=2**63)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]

# Fields of OpenAI's or of other servers that would change the output, with the values that wouldn't.
_UNSUPPORTED_FIELDS: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "background": (False,),
    "bad_words": ([],),
    "chat_template": (),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_REPLACEMENT_FIELDS = {
    "function_call": "tool_choice",
    "functions": "tools",
    "grammar": "response_format",
    "guided": "response_format",
    "json_schema": "response_format",
    "prompt_logprobs": "echo with logprobs on /v1/completions",
    "structured_outputs": "response_format",
}


class Schema(BaseModel):
    """Unknown fields are ignored, because routers and UIs add their own. A null is an absent field."""

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _validate_supported_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {name: value for name, value in data.items() if value is not None}
        for name, value in fields.items():
            field_name = "guided" if name.startswith("guided_") else name
            if field_name in cls.unsupported and value not in cls.unsupported[field_name]:
                advice = (
                    f" Use {_REPLACEMENT_FIELDS[field_name]}." if field_name in _REPLACEMENT_FIELDS else ""
                )
                raise InvalidRequestError(f"This server doesn't support that field.{advice}", name)
        return fields


def build_literal_validator(literal_type: Any, *, reason: str) -> BeforeValidator:
    """For a `type` field: rejects values outside `literal_type` with `reason`."""
    allowed_values = get_args(literal_type)

    def validate_literal(value: Any) -> Any:
        if value not in allowed_values:
            raise InvalidRequestError(f"Must be {allowed_values[0]!r}: {reason}.", None)
        return value

    return BeforeValidator(validate_literal)


def _validate_bias_count(biases: Any) -> Any:
    # pydantic would check a dictionary's length only after every entry.
    if isinstance(biases, dict) and len(biases) > limits.MAX_BIASED_TOKENS:
        raise InvalidRequestError(f"At most {limits.MAX_BIASED_TOKENS} tokens can be biased.", None)
    return biases


class JsonSchema(Schema):
    name: str = "response"
    description: str | None = None
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool | None = None


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _validate_json_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise InvalidRequestError("Field required.", "json_schema")
        return self

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the output must match, if any."""
        if self.type == "text":
            return None
        return (self.json_schema and self.json_schema.schema_) or {"type": "object"}


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelFields(Schema):
    """The fields of every request that runs the model."""

    model: str | None = None
    cache_salt: str = Field("", max_length=1024, description="Only requests with the same salt share caches.")
    safety_identifier: Any = Field("", description="Partitions the caches, unless there is a cache_salt.")
    user: Any = Field("", description="Partitions the caches, unless there is a salt or a safety_identifier.")

    @property
    def cache_partition(self) -> str:
        """The engine's salt. Each field has its own namespace, so a value of one can't match another's."""
        for name in ("cache_salt", "safety_identifier", "user"):
            if (value := getattr(self, name)) != "":
                return hashlib.sha256(to_json([name, value])).hexdigest()
        return ""


class MethodFields(ModelFields):
    decoding: str | dict[str, Any] | None = Field(None, description="A method's name, or its settings.")
    grounding: bool = Field(False, description="Report which spans the sources support, with citations.")


class SamplingFields(MethodFields):
    """The fields that chat, completions and Responses share."""

    unsupported = _UNSUPPORTED_FIELDS | {"guided": ()}

    stream: bool = False
    min_tokens: TokenCount = 0
    # Where the type allows None, the model's `SamplingDefaults` apply.
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 and -1 keep every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_validate_bias_count)
    ] = Field(default_factory=dict)
    stop: StopString | Annotated[Items[StopString], Field(max_length=limits.MAX_STOP_STRINGS)] = ""
    stop_token_ids: Items[TokenId] = Field(default_factory=list, max_length=limits.MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    confidence: bool = Field(False, description="Report the probability that each output is correct.")
    min_confidence: float | None = Field(
        None, ge=0, le=1, strict=True, description="Abstain if the score is lower. Implies confidence."
    )

    def override_defaults(self, defaults: SamplingDefaults) -> SamplingDefaults:
        overrides = self.model_dump(include=set(SamplingDefaults.model_fields), exclude_none=True)
        return defaults.model_copy(update=overrides)

    @property
    def returns_grounding(self) -> bool:
        return self.grounding

    @property
    def returns_confidence(self) -> bool:
        return self.confidence or (self.min_confidence is not None and not self.returns_grounding)


class ChoiceFields(SamplingFields):
    """The fields that chat and completions share."""

    n: int = Field(1, ge=1, le=limits.MAX_N)
    best_of: int = Field(1, ge=1)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    response_format: ResponseFormat = Field(default_factory=lambda: ResponseFormat(type="text"))
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @model_validator(mode="after")
    def _validate_best_of(self) -> Self:
        if self.best_of > self.n:
            raise InvalidRequestError("This server doesn't support a best_of above n.", "best_of")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
