"""The functions that an output may call."""

from dataclasses import dataclass
from typing import Any

from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.schemas.chat import AllowedToolsChoice, Function, TemplateFields, Tool


@dataclass(frozen=True)
class ToolConfig:
    functions: list[Function]
    is_required: bool
    max_calls: int

    @staticmethod
    def from_request(body: TemplateFields) -> "ToolConfig | None":
        """Resolves `tools`, `tool_choice` and the limits on calls. None if no function can be called."""
        functions = {tool.function.name: tool.function for tool in body.tools}
        if len(functions) < len(body.tools):
            raise InvalidRequestError("Two tools have the same name.", "tools")
        max_calls = limits.MAX_TOOL_CALLS if body.parallel_tool_calls else 1
        match body.tool_choice:
            case Tool() as tool:
                mode, selected_tools, max_calls = "required", [tool], 1
            case AllowedToolsChoice(allowed_tools=allowed):
                mode, selected_tools = allowed.mode, allowed.tools
            case mode:
                selected_tools = [] if mode == "none" else body.tools
        names = dict.fromkeys(tool.function.name for tool in selected_tools)
        if unknown_names := names.keys() - functions.keys():
            raise InvalidRequestError(
                f"tool_choice names {min(unknown_names)!r}, which isn't in tools.", "tool_choice"
            )
        if mode == "required" and not names:
            raise InvalidRequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
        if body.max_tool_calls is not None:
            max_calls = min(max_calls, body.max_tool_calls)
        if mode == "required" and not max_calls:
            raise InvalidRequestError(
                "tool_choice requires a call, but max_tool_calls is 0.", "max_tool_calls"
            )
        if not names or not max_calls:
            return None
        return ToolConfig([functions[name] for name in names], mode == "required", max_calls)

    def build_definitions(self) -> list[dict[str, Any]]:
        """The functions in the format of chat templates."""
        field_names = {"name", "description", "parameters"}
        return [
            {"type": "function", "function": function.model_dump(include=field_names, exclude_none=True)}
            for function in self.functions
        ]
