"""The bodies of the prefill-only routes, /v1/confidence and /v1/activations."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.schemas.chat import Messages, TemplateFields
from sharpserve.server.schemas.common import MethodFields, ModelFields, ResponseFormat, TokenId


class ConfidenceRequest(MethodFields, TemplateFields):
    unsupported = {  # noqa: RUF012
        "chat_template": (),
        "continue_final_message": (False,),
        "min_confidence": (),
        "stream": (False,),
    }

    messages: Messages = Field(description="The conversation, and last the assistant's answer to score.")
    response_format: ResponseFormat = Field(
        default_factory=lambda: ResponseFormat(type="text"), description="Whether grounding reads it as JSON."
    )
    add_special_tokens: bool = False

    @model_validator(mode="after")
    def _validate_last_message(self) -> Self:
        if len(self.messages) < 2 or self.messages[-1].role != "assistant":
            raise InvalidRequestError("Must end in an assistant message that answers the others.", "messages")
        if self.grounding and self.messages[-1].tool_calls:
            message = "Grounding can't score given tool calls. Send their arguments as JSON content."
            raise InvalidRequestError(message, "messages")
        return self


class ActivationsRequest(ModelFields, TemplateFields):
    unsupported = {"chat_template": (), "stream": (False,)}  # noqa: RUF012

    messages: Messages
    add_special_tokens: bool = False
    token: TokenId | Annotated[str, Field(min_length=1, max_length=256)] = Field(
        description="An id, or a text whose first token is meant."
    )
    positions: int = Field(
        limits.MAX_LOGIT_LENS_POSITIONS,
        ge=1,
        le=limits.MAX_LOGIT_LENS_POSITIONS,
        description="How many of the prompt's last tokens to report.",
    )
    whole_prompt: bool = Field(
        False, description="Add each layer's log-sum-exp and entropy over all positions."
    )
