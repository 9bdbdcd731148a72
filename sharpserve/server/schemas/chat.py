"""The body of a chat completion."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, model_validator

from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.schemas.common import ChoiceFields, Items, Schema, TopLogprobs, build_literal_validator

_TextType = Literal["text", "input_text", "output_text", "refusal"]
_FunctionType = Literal["function"]
FunctionType = Annotated[
    _FunctionType, build_literal_validator(_FunctionType, reason="hosted and custom tools aren't served")
]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class TextPart(Schema):
    type: Annotated[
        _TextType, build_literal_validator(_TextType, reason="images, audio and files aren't served")
    ]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = str | Items[TextPart]


class _ThinkingPart(Schema):
    thinking: Content

    @property
    def text(self) -> str:
        return (
            self.thinking if isinstance(self.thinking, str) else "".join(part.text for part in self.thinking)
        )


def _is_thinking_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


class FunctionCall(Schema):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Schema):
    id: str = ""
    type: FunctionType = "function"
    function: FunctionCall


class Message(Schema):
    unsupported = {"audio": (), "function_call": ()}  # noqa: RUF012

    role: Role
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _extract_reasoning(cls, data: Any) -> Any:
        """Reads an assistant turn's `reasoning`, or else its `thinking` parts, as `reasoning_content`."""
        if not isinstance(data, dict) or data.get("role") != "assistant":
            return data
        thinking_parts = []
        if isinstance(parts := data.get("content"), list):
            thinking_parts = [_ThinkingPart.model_validate(part) for part in parts if _is_thinking_part(part)]
            data = data | {"content": [part for part in parts if not _is_thinking_part(part)]}
        reasoning = data.get("reasoning_content") or (
            data["reasoning"] if isinstance(data.get("reasoning"), str) else None
        )
        return data | {
            "reasoning_content": reasoning or "\n".join(part.text for part in thinking_parts) or None
        }

    @model_validator(mode="after")
    def _validate_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError("Field required.", "content")
        return self

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content)
        return self.content or self.refusal or ""


class Function(Schema):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Schema):
    type: FunctionType
    function: Function


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedToolsChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolMode = Literal["none", "auto", "required"]
Messages = Annotated[Items[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]


class Document(Schema):
    text: str
    id: str | int | None = None
    title: str = ""

    @model_validator(mode="wrap")
    @classmethod
    def _accept_string(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        return validate({"text": data} if isinstance(data, str) else data)


Documents = Annotated[Items[Document], Field(max_length=limits.MAX_DOCUMENTS)]


class TemplateFields(Schema):
    """The fields besides `messages` that determine a chat's prompt."""

    documents: Documents = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list, max_length=limits.MAX_TOOLS)
    tool_choice: ToolMode | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, ge=0)
    reasoning_effort: str | None = Field(None, max_length=32)
    add_generation_prompt: bool | None = Field(
        None, description="True, unless the last message is continued."
    )
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class ChatRequest(ChoiceFields, TemplateFields):
    unsupported = ChoiceFields.unsupported | {"echo": (False,)}

    messages: Messages
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    add_special_tokens: bool = False

    @property
    def returns_grounding(self) -> bool:
        return self.grounding or (bool(self.documents) and self.min_confidence is not None)

    @model_validator(mode="after")
    def _validate_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("It needs logprobs to be true.", "top_logprobs")
        return self
