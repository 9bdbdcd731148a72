"""The body of a Responses API request, and its conversion to a chat request."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.schemas import chat
from sharpserve.server.schemas.common import (
    Items,
    JsonSchema,
    ResponseFormat,
    SamplingFields,
    Schema,
    TokenCount,
    TopLogprobs,
)


class MessageItem(Schema):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: chat.Content


class CallItem(Schema):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CallOutputItem(Schema):
    type: Literal["function_call_output"]
    call_id: str
    output: chat.Content


class ReasoningText(Schema):
    text: str


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: Items[ReasoningText] = Field(default_factory=list)


class ItemReference(Schema):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _get_item_type(item: Any) -> str | None:
    if not isinstance(item, dict):
        return getattr(item, "type", None)
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(
        _get_item_type,
        custom_error_type="unknown_item",
        custom_error_message="Must be a message, a function call or its output, reasoning or a reference",
    ),
]


class _FunctionTypeField(Schema):
    type: chat.FunctionType


class FunctionTool(chat.Function, _FunctionTypeField):
    """A chat's tool, flattened. `type` is checked first, as a hosted tool has no name."""

    def to_chat_tool(self) -> chat.Tool:
        return chat.Tool(type="function", function=self)


class NamespaceTool(Schema):
    type: Literal["namespace"]
    name: chat.FunctionName
    description: str = ""
    tools: Items[FunctionTool] = Field(max_length=limits.MAX_TOOLS)

    def to_chat_tools(self) -> list[chat.Tool]:
        """Chat templates have no namespaces. The first function's description includes the namespace's."""
        tools: list[chat.Tool] = []
        for tool in self.tools:
            description = "\n\n".join(filter(None, ["" if tools else self.description, tool.description]))
            fields = {"name": qualify_name(self.name, tool.name), "description": description or None}
            tools.append(tool.model_copy(update=fields).to_chat_tool())
        return tools


def qualify_name(namespace: str | None, name: str) -> str:
    """The name by which the model calls a function."""
    return f"{namespace}.{name}" if namespace else name


def _get_tool_type(tool: Any) -> str:
    type_name = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "namespace" if type_name == "namespace" else "function"


Tool = Annotated[
    Annotated[FunctionTool, Tag("function")] | Annotated[NamespaceTool, Tag("namespace")],
    Discriminator(_get_tool_type),
]


def _convert_to_chat_tools(tools: Sequence[Tool]) -> list[chat.Tool]:
    chat_tools: list[chat.Tool] = []
    for tool in tools:
        chat_tools += tool.to_chat_tools() if isinstance(tool, NamespaceTool) else [tool.to_chat_tool()]
        if len(chat_tools) > limits.MAX_TOOLS:
            raise InvalidRequestError(f"At most {limits.MAX_TOOLS} functions can be given.", "tools")
    return chat_tools


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Schema):
    unsupported = {"verbosity": ("medium",)}  # noqa: RUF012

    format: TextFormat = Field(default_factory=lambda: TextFormat(type="text"))


class ReasoningOptions(Schema):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesRequest(SamplingFields):
    unsupported = SamplingFields.unsupported | {
        "context_management": ([],),
        "conversation": (),
        "n": (1,),
        "prompt": (),
        "response_format": (),
        "truncation": ("disabled",),
    }

    input: str | Annotated[Items[InputItem], Field(max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    documents: chat.Documents = Field(default_factory=list)
    max_output_tokens: TokenCount | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    tools: Items[Tool] = Field(default_factory=list, max_length=limits.MAX_TOOLS)
    tool_choice: chat.ToolMode | FunctionTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, ge=0)
    include: Items[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def to_chat_request(self, items: Sequence[InputItem]) -> chat.ChatRequest:
        """`items` is the whole conversation, with its references resolved."""
        sampling_fields: dict[str, Any] = {name: getattr(self, name) for name in SamplingFields.model_fields}
        instructions = [chat.Message(role="system", content=self.instructions)] if self.instructions else []
        text = self.text.format
        return chat.ChatRequest.model_construct(
            **sampling_fields,
            messages=instructions + _convert_to_messages(items),
            documents=self.documents,
            max_tokens=self.max_output_tokens,
            response_format=ResponseFormat(type=text.type, json_schema=text),
            reasoning_effort=self.reasoning.effort,
            tools=_convert_to_chat_tools(self.tools),
            tool_choice=self._convert_tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            max_tool_calls=self.max_tool_calls,
            logprobs=self.top_logprobs > 0 or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _convert_tool_choice(self) -> chat.ToolMode | chat.Tool | chat.AllowedToolsChoice:
        match self.tool_choice:
            case FunctionTool() as tool:
                return tool.to_chat_tool()
            case AllowedTools(mode=mode, tools=tools):
                allowed = chat.AllowedTools(mode=mode, tools=_convert_to_chat_tools(tools))
                return chat.AllowedToolsChoice(type="allowed_tools", allowed_tools=allowed)
            case mode:
                return mode


def _convert_to_messages(items: Sequence[InputItem]) -> list[chat.Message]:
    """An assistant's turn is one message in a chat, but separate items for reasoning, text and calls."""
    messages: list[chat.Message] = []

    def assistant_turn(*, force_new: bool = False) -> chat.Message:
        if force_new or not messages or messages[-1].role != "assistant":
            messages.append(chat.Message(role="assistant"))
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                assistant_turn(force_new=True).reasoning_content = "".join(part.text for part in item.content)
            case MessageItem(role="assistant"):
                assistant_turn(force_new=bool(messages and messages[-1].content)).content = item.content
            case MessageItem():
                messages.append(chat.Message(role=item.role, content=item.content))
            case CallItem():
                function = chat.FunctionCall(
                    name=qualify_name(item.namespace, item.name), arguments=item.arguments
                )
                assistant_turn().tool_calls.append(chat.ToolCall(id=item.call_id, function=function))
            case CallOutputItem():
                messages.append(chat.Message(role="tool", content=item.output, tool_call_id=item.call_id))
    return messages
