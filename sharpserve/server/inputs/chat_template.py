"""Renders a conversation as a prompt with the model's chat template."""

import contextlib
import hashlib
import inspect
import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

from sharpserve.engine.text.documents import Document, add_documents
from sharpserve.engine.text.reasoning_formats import (
    MISTRAL_THINK_FORMAT,
    detect_model_format,
    find_open_format,
)
from sharpserve.engine.text.tokenizer import ControlTokenEscaper
from sharpserve.errors import InvalidRequestError
from sharpserve.server.inputs.tool_formats import (
    CALL_ID,
    CALL_ID_LENGTH,
    HERMES_FORMAT,
    TOOL_CALL_FORMATS,
    ToolCallFormat,
    format_json,
)
from sharpserve.server.inputs.tools import ToolConfig
from sharpserve.server.inputs.turn_layout import fit_turns, merge_turns, sort_results, split_parallel_calls
from sharpserve.server.schemas.chat import Message, TemplateFields, ToolCall
from sharpserve.server.serialization import Json, check_node_count

_RESERVED_VARIABLES = {"messages", "conversations"} | set(
    inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
)
_REQUIRED_CALL_DESCRIPTION = """\
You can call these functions:
{functions}

To call one, reply in this form:
{example}
Reply with a function call."""
# It defers to the client's system prompt. Unless it names the alternative to a call, SmolLM2-1.7B calls a
# function on nearly every turn. Measure a change with benchmarks/tool_choice.py.
_OPTIONAL_CALL_DESCRIPTION = """\
Functions are available, and calling them is optional:
{functions}

A call has this form:
{example}

Call a function if the instructions above say so, or if the request needs one. \
Otherwise, answer the user directly in plain text."""
_EXAMPLE_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "function_name", "arguments": {"argument_name": "value"}},
}
_RESULT_FORMAT = "<tool_response>\n{}\n</tool_response>"


class _ToolSupport(NamedTuple):
    """What a chat template renders itself."""

    call_format: ToolCallFormat
    renders_tools: bool
    renders_calls: bool


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.added_tokens_decoder.values()
        special_tokens = {token.content for token in added_tokens if token.special}
        # Tags such as Qwen's <tool_response> aren't marked special, yet a user or a tool mustn't forge them.
        source = str(tokenizer.chat_template)
        markup = source + _RESULT_FORMAT
        tags = {token.content for token in added_tokens if token.content.strip() and token.content in markup}
        self._escape = ControlTokenEscaper(special_tokens)
        self._escape_with_tags = ControlTokenEscaper(special_tokens | tags)
        self.reasoning_format = detect_model_format(source, {token.content for token in added_tokens})
        # Mistral's templates read reasoning from `content`, and render it between the markers.
        self._inlines_reasoning = MISTRAL_THINK_FORMAT.start in source

    @property
    def tool_call_format(self) -> ToolCallFormat:
        return self._tool_support.call_format

    def render(
        self, messages: Sequence[Message], options: TemplateFields, tool_config: ToolConfig | None
    ) -> str:
        """The prompt, in which only the template's own control tokens are left unescaped."""
        if not self._tokenizer.chat_template:
            message = "This model has no chat template. Use /v1/completions, or serve an instruct model."
            raise InvalidRequestError(message, "messages")
        if options.continue_final_message and options.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt can't both be true."
            raise InvalidRequestError(message, "continue_final_message")
        _check_arguments_size(messages)
        turns = [self._build_turn(message) for message in messages]
        documents = [
            Document(*self._escape_with_tags([document.text, document.title]))
            for document in options.documents
        ]
        turns, document_variables = add_documents(turns, documents, self._tokenizer)
        tools = self._escape_with_tags(tool_config.build_definitions()) if tool_config else None
        uses_tools = tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
        arguments = self._build_variables(options) | {
            "add_generation_prompt": options.add_generation_prompt in (None, True)
            and not options.continue_final_message,
            "continue_final_message": options.continue_final_message,
            **document_variables,
        }
        try:
            if uses_tools:
                return self._render_with_tools(turns, tools, tool_config, arguments)
            return self._render_all_turns(turns, tools=None, **arguments)
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"The model's chat template rejected these messages: {error}"
            raise InvalidRequestError(message, "messages") from None

    def render_as_generated(self, assistant_message: Message, prompt: str) -> str:
        """The text that the model would generate after `prompt` for this message. Bypasses the template."""
        [turn] = _convert_calls_to_text([self._build_turn(assistant_message)], self.tool_call_format)
        if format_ := find_open_format(prompt):
            return (
                f"{turn.get('reasoning_content', '')}{format_.forced_end}{format_.separator}{turn['content']}"
            )
        return str(turn["content"])

    def _render_with_tools(
        self, turns: list[Json], tools: list[Json] | None, tool_config: ToolConfig | None, arguments: Json
    ) -> str:
        """Leaves as much as possible to the template. The last resort needs only plain text turns."""
        call_format, renders_tools, renders_calls = self._tool_support
        turns = sort_results(turns)
        if CALL_ID in call_format.markup:
            turns = list(map(_shorten_call_ids, turns))
        text_turns = _convert_results_to_text(_convert_calls_to_text(turns, call_format))
        if renders_tools:
            native_turns = (
                _adapt_calls(turns, call_format)
                if renders_calls
                else _convert_calls_to_text(turns, call_format)
            )
            if self._renders_results_as_user_text:
                native_turns = _convert_results_to_text(native_turns)
            # A template can raise on the order of turns, or while it traverses a malformed schema.
            for layout in (native_turns, text_turns):
                with contextlib.suppress(Exception):
                    return self._render_all_turns(
                        _attach_tools(layout, tools, call_format), tools=tools, **arguments
                    )
            with contextlib.suppress(Exception):
                described_turns = self._describe_tools(native_turns, tools, tool_config)
                return self._render_all_turns(described_turns, tools=None, **arguments)
        return self._render_all_turns(
            self._describe_tools(text_turns, tools, tool_config), tools=None, **arguments
        )

    def _apply_template(self, turns: list[Json], **options: Any) -> str:
        return str(self._tokenizer.apply_chat_template(turns, tokenize=False, **options))

    def _render_all_turns(self, turns: list[Json], **options: Any) -> str:
        return self._apply_template(
            fit_turns(turns, lambda layout: self._apply_template(layout, **options)), **options
        )

    def _build_turn(self, message: Message) -> Json:
        turn: Json = {
            "role": "system" if message.role == "developer" else message.role,
            "content": message.text,
        }
        for name in ("name", "reasoning_content", "tool_call_id"):
            if value := getattr(message, name):
                turn[name] = value
        if message.tool_calls:
            turn["tool_calls"] = [_build_template_call(call) for call in message.tool_calls]
        escaped: Json = (self._escape_with_tags if message.role in ("user", "tool") else self._escape)(turn)
        if reasoning := escaped.get("reasoning_content"):
            escaped["thinking"] = reasoning  # GPT-OSS's template reads this key.
            if self._inlines_reasoning and message.role == "assistant":
                start, end = MISTRAL_THINK_FORMAT.start, MISTRAL_THINK_FORMAT.end
                escaped["content"] = f"{start}{reasoning}{end}{escaped['content']}"
        return escaped

    def _build_variables(self, options: TemplateFields) -> Json:
        if reserved := _RESERVED_VARIABLES.intersection(options.chat_template_kwargs):
            message = f"chat_template_kwargs can't set {min(reserved)!r}."
            raise InvalidRequestError(message, "chat_template_kwargs")
        effort = options.reasoning_effort
        # Granite's template reads `thinking`.
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        variables: Json = {"reasoning_effort": effort} | switches if effort else {}
        escaped: Json = self._escape(variables | options.chat_template_kwargs)
        return escaped

    def _describe_tools(
        self, turns: list[Json], tools: list[Json] | None, tool_config: ToolConfig | None
    ) -> list[Json]:
        """Describe the tools after the client's system prompt, for a template that can't."""
        if not tools or tool_config is None:
            return turns
        template = _REQUIRED_CALL_DESCRIPTION if tool_config.is_required else _OPTIONAL_CALL_DESCRIPTION
        description = template.format(
            functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self.tool_call_format.format_calls([_EXAMPLE_CALL]),
        )
        system_turns = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
        system_turn = merge_turns([*system_turns, {"role": "system", "content": description}])
        return [system_turn, *turns[len(system_turns) :]]

    @cached_property
    def _renders_results_as_user_text(self) -> bool:
        """SmolLM3's template does. Without tags, the model would read a result as a new request."""
        turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Done."}]
        with contextlib.suppress(Exception):
            result_prompt, user_prompt = (
                self._apply_template([*turns, {"role": role, "content": "Text."}])
                for role in ("tool", "user")
            )
            return result_prompt == user_prompt
        return False

    @cached_property
    def _tool_support(self) -> _ToolSupport:
        """Renders a tool and a call, and searches the prompt for each of `TOOL_CALL_FORMATS`."""
        description = "Probes the template."
        parameters = {
            "type": "object",
            "properties": {"argument_name": {"type": "string", "description": "Any."}},
        }
        function = {"name": "function_name", "description": description, "parameters": parameters}
        tools: list[Json] = [{"type": "function", "function": function}]
        turns: list[Json] = [{"role": "user", "content": "Go."}]
        turns.append({"role": "assistant", "content": "", "tool_calls": [_EXAMPLE_CALL]})
        for renders_calls, call_format in itertools.product((True, False), TOOL_CALL_FORMATS):
            marker = call_format.format_calls([_EXAMPLE_CALL]) if renders_calls else call_format.prompt_marker
            with contextlib.suppress(Exception):
                prompt = self._apply_template(_attach_tools(turns, tools, call_format), tools=tools)
                if marker and marker in prompt and description in prompt:
                    return _ToolSupport(call_format, renders_tools=True, renders_calls=renders_calls)
        return _ToolSupport(HERMES_FORMAT, renders_tools=False, renders_calls=False)


def _check_arguments_size(messages: Sequence[Message]) -> None:
    """`arguments` strings are parsed too, so together they have the same limit as the body."""
    arguments = (call.function.arguments for message in messages for call in message.tool_calls)
    documents = [text.encode() for text in arguments if isinstance(text, str)]
    check_node_count(documents, "The arguments of the tool calls have", "messages")


def _build_template_call(call: ToolCall) -> Json:
    """Templates expect arguments as an object, where the API has a string."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        # Truncated arguments remain a string.
        with contextlib.suppress(ValueError):
            arguments = from_json(arguments or "{}")
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _shorten_call_ids(turn: Json) -> Json:
    """Mistral's templates accept only ids of `CALL_ID_LENGTH` characters."""

    def shorten_id(call_id: str) -> str:
        if len(call_id) == CALL_ID_LENGTH and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]

    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": shorten_id(call["id"])} for call in turn["tool_calls"]]}
    return (
        turn | {"tool_call_id": shorten_id(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn
    )


def _attach_tools(turns: list[Json], tools: list[Json] | None, call_format: ToolCallFormat) -> list[Json]:
    if not (tools and call_format.has_tools_in_system_turn):
        return turns
    if turns[0]["role"] != "system":
        turns = [{"role": "system", "content": "You are a helpful assistant with some tools."}, *turns]
    return [turns[0] | {"tools": format_json([tool["function"] for tool in tools])}, *turns[1:]]


def _adapt_calls(turns: list[Json], call_format: ToolCallFormat) -> list[Json]:
    """Rearranges the turns with calls that a template of `call_format` would render incorrectly."""
    if call_format.separator is None:
        return split_parallel_calls(turns)
    if not call_format.renders_text_after_results:
        return turns
    # Text after the results would end the model's turn, so in the current turn it is passed as reasoning.
    turns = list(turns)
    for index, turn in reversed(list(enumerate(turns[:-1]))):
        if turns[index + 1]["role"] == "user":
            break
        if turn["content"] and "tool_calls" in turn:
            reasoning = "\n\n".join(filter(None, [turn.get("reasoning_content"), turn["content"]]))
            turns[index] = turn | {"content": "", "reasoning_content": reasoning}
    return turns


def _convert_calls_to_text(turns: list[Json], call_format: ToolCallFormat) -> list[Json]:
    converted_turns = [turn.copy() for turn in turns]
    for turn in converted_turns:
        calls = call_format.format_calls(turn.pop("tool_calls", []))
        turn["content"] = "\n".join(filter(None, [turn["content"], calls]))
    return converted_turns


def _convert_results_to_text(turns: list[Json]) -> list[Json]:
    """Consecutive results become one user turn."""
    converted_turns: list[Json] = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (_RESULT_FORMAT.format(turn["content"]) for turn in run)
            converted_turns.append({"role": "user", "content": "\n".join(results)})
        else:
            converted_turns += run
    return converted_turns
