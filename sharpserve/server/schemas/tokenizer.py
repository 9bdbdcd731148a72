"""The bodies of the tokenizer routes, as in vLLM."""

from pydantic import Field

from sharpserve.server import limits
from sharpserve.server.schemas.chat import Messages, TemplateFields
from sharpserve.server.schemas.common import Items, Schema, TokenId


class TokenizeRequest(TemplateFields):
    unsupported = {"chat_template": ()}  # noqa: RUF012

    model: str | None = None
    prompt: str | None = Field(None, max_length=limits.MAX_TOKENIZE_LENGTH)
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(None, description="True for a prompt, false for messages.")
    return_token_strs: bool = False


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: Items[TokenId] = Field(max_length=limits.MAX_TOKENIZE_LENGTH)
