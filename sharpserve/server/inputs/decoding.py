"""Splits the `decoding` field into a method, which equal requests share, and per-request settings."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, StrictInt, StrictStr, ValidationError

from sharpserve.decoding import Method
from sharpserve.engine.served_model import ServedModel
from sharpserve.errors import InvalidRequestError
from sharpserve.server.schemas.chat import ChatRequest
from sharpserve.server.serialization import Json

_Passages = Annotated[
    tuple[Annotated[StrictStr, Field(min_length=1)], ...],
    Field(min_length=1, max_length=256),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class DecodingConfig(BaseModel):
    method: Method
    prompt_length: Annotated[StrictInt, Field(ge=1)] | None = None
    context: _Passages | None = None  # The text to remove from the prompt for the contrast prompt.

    def serialize(self) -> Json:
        """The `decoding` field of a response."""
        fields = self.method.model_dump(mode="json") | {"prompt_length": self.prompt_length}
        if self.method.requires_contrast_prompt:
            fields["context"] = self.context and list(self.context)
        return fields


def check_grounded_fields(body: ChatRequest) -> None:
    """Rejects the fields that forbid ending an answer after any span."""
    conflicts = {
        "response_format": body.response_format.output_schema is not None,
        "min_tokens": body.min_tokens,
        "ignore_eos": body.ignore_eos,
    }
    for param, is_set in conflicts.items():
        if is_set:
            message = (
                f"The grounded method can end an answer after any sentence, which {param} doesn't allow. "
                'Use another method with "grounding": true, or with min_confidence.'
            )
            raise InvalidRequestError(message, param)


def parse_decoding(model: ServedModel, settings: dict[str, Any]) -> DecodingConfig:
    method_settings = dict(settings)
    prompt_length, context = method_settings.pop("prompt_length", None), method_settings.pop("context", None)
    method = model.resolve_method(method_settings)
    if context is not None and not method.requires_contrast_prompt:
        raise InvalidRequestError(
            f"decoding.context: {method.method} has no such setting.", "decoding.context"
        )
    try:
        return DecodingConfig(method=method, prompt_length=prompt_length, context=context)
    except ValidationError as error:
        first_error = error.errors()[0]
        param = f"decoding.{first_error['loc'][0]}"
        raise InvalidRequestError(f"{param}: {first_error['msg']}.", param) from None
