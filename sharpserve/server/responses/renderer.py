"""Renders a generation in the Responses API's format: output items, and the events that build it."""

import time
from collections.abc import Callable
from typing import Any

from sharpserve.server.errors import ApiError
from sharpserve.server.outputs.completion_output import CompletionOutput, ToolCallDelta
from sharpserve.server.outputs.confidence import ConfidenceRenderer, serialize_confidence
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.outputs.logprobs import ChatLogprobs
from sharpserve.server.schemas.responses import NamespaceTool, ResponsesRequest, qualify_name
from sharpserve.server.serialization import Json, format_sse_event, generate_id


class ResponseRenderer:
    """A response that isn't streamed is built by the same steps, without serializing the events."""

    def __init__(
        self,
        generation: Generation,
        body: ResponsesRequest,
        on_complete: Callable[[Json], None] = lambda response: None,
    ) -> None:
        self._generation = generation
        self._on_complete = on_complete
        self._is_streaming = body.stream
        self._response = _build_response(generation, body)
        self._output: list[Json] = self._response["output"]
        self._namespaced_functions = {
            qualify_name(namespace.name, tool.name): {"name": tool.name, "namespace": namespace.name}
            for namespace in body.tools
            if isinstance(namespace, NamespaceTool)
            for tool in namespace.tools
        }
        self._open_item: Json | None = None
        self._events: list[str] = []
        self._sequence_number = 0
        [request], table = generation.choice_requests, generation.processed_request.token_bytes_table
        self._logprobs = None if request.sampling.logprobs is None else ChatLogprobs(table, request)
        self._confidence_renderer = ConfidenceRenderer(table, request) if request.confidence else None
        self._scored_tokens: list[Json] = []
        self._sent_token_count = 0
        self._spans: list[Json] = []
        self._sent_span_count = 0

    def render_response(self, outputs: list[CompletionOutput]) -> Json:
        self.render_stream_delta(outputs[0])
        self.render_stream_end()
        return self._response

    def render_stream_start(self) -> str:
        self._emit_event("response.created", response=self._response)
        self._emit_event("response.in_progress", response=self._response)
        return self._drain_events()

    def render_stream_delta(self, delta: CompletionOutput) -> str:
        entries = self._logprobs.render_entries(delta) if self._logprobs else []
        if confidence := self._confidence_renderer and self._confidence_renderer.render_delta(delta):
            self._scored_tokens += confidence["tokens"]
            if delta.finish_reason:
                self._response["confidence"] = confidence | {"tokens": self._scored_tokens}
        self._spans += delta.spans
        if delta.grounding:
            self._response["grounding"] = serialize_confidence(delta.grounding) | {"spans": self._spans}
        if delta.refusal:
            self._add_refusal(delta.refusal)
        if delta.reasoning:
            self._add_text("reasoning", delta.reasoning)
        in_message = self._open_item is not None and self._open_item["type"] == "message"
        if delta.text or (entries and in_message):
            self._add_text("message", delta.text, logprobs=entries)
        for call in delta.tool_calls:
            self._add_tool_call(call)
        if delta.finish_reason:
            self._finish_response(is_truncated=delta.finish_reason == "length")
        return self._drain_events()

    def render_stream_end(self) -> str:
        usage = self._generation.usage
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self._on_complete(self._response)
        self._emit_event(f"response.{self._response['status']}", response=self._response)
        return self._drain_events()

    def render_stream_error(self, error: ApiError) -> str:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        self._emit_event("response.failed", response=self._response)
        # The API's own error event has its fields at the top, but the SDK needs the envelope.
        self._emit_event(
            "error", code=error.code, message=error.message, param=error.param, **error.build_envelope()
        )
        return self._drain_events()

    def _add_text(self, type_name: str, text: str, **extra: list[Json]) -> None:
        item = self._open_item
        if item is None or item["type"] != type_name:
            item = self._start_text_item(type_name)
        part = item["content"][0]
        part["text"] += text
        if extra:
            part["logprobs"] += extra["logprobs"]
        self._emit_delta(part["type"], item, text, content_index=0, **extra)

    def _add_refusal(self, reason: str) -> None:
        item = self._start_item_with_part(_build_message(), {"type": "refusal", "refusal": ""})
        item["content"][0]["refusal"] = reason
        self._emit_delta("refusal", item, reason, content_index=0)

    def _start_text_item(self, type_name: str) -> Json:
        if type_name == "message":
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            return self._start_item_with_part(_build_message(), part)
        item = {"type": "reasoning", "id": generate_id("rs_"), "summary": [], "content": []}
        return self._start_item_with_part(item, {"type": "reasoning_text", "text": ""})

    def _start_item_with_part(self, item: Json, part: Json) -> Json:
        self._start_item(item)
        item["content"].append(part)
        self._emit_event("response.content_part.added", **self._locate_item(item), content_index=0, part=part)
        return item

    def _add_tool_call(self, call: ToolCallDelta) -> None:
        if call.id:
            self._start_item(
                {
                    "type": "function_call",
                    "id": generate_id("fc_"),
                    "call_id": call.id,
                    **self._namespaced_functions.get(call.name, {"name": call.name}),
                    "arguments": "",
                }
            )
        item = self._output[-1]
        item["arguments"] += call.arguments
        self._emit_delta("function_call_arguments", item, call.arguments)

    def _start_item(self, item: Json) -> None:
        self._finish_item("completed")
        item["status"] = "in_progress"
        self._open_item = item
        self._output.append(item)
        self._emit_event("response.output_item.added", output_index=len(self._output) - 1, item=item)

    def _finish_item(self, status: str) -> None:
        item, self._open_item = self._open_item, None
        if item is None:
            return
        item["status"] = status
        location = self._locate_item(item)
        if item["type"] == "function_call":
            self._emit_event(
                "response.function_call_arguments.done",
                **location,
                name=item["name"],
                arguments=item["arguments"],
            )
        else:
            part = item["content"][0]
            text = {name: part[name] for name in ("text", "logprobs", "refusal") if name in part}
            self._emit_event(f"response.{part['type']}.done", **location, content_index=0, **text)
            self._emit_event("response.content_part.done", **location, content_index=0, part=part)
        self._emit_event("response.output_item.done", output_index=location["output_index"], item=item)

    def _finish_response(self, *, is_truncated: bool) -> None:
        if not self._output:
            self._start_text_item("message")  # An empty output still gets a message.
        status = self._response["status"] = "incomplete" if is_truncated else "completed"
        self._finish_item(status)
        if is_truncated:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())

    def _locate_item(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self._output) - 1}

    def _emit_delta(self, part_type: str, item: Json, delta: str, **fields: Any) -> None:
        if unsent := self._scored_tokens[self._sent_token_count :]:
            fields["confidence"] = {"tokens": unsent}
            self._sent_token_count += len(unsent)
        if unsent := self._spans[self._sent_span_count :]:
            fields["grounding"] = {"spans": unsent}
            self._sent_span_count += len(unsent)
        self._emit_event(f"response.{part_type}.delta", **self._locate_item(item), delta=delta, **fields)

    def _emit_event(self, type_name: str, **fields: Any) -> None:
        if self._is_streaming:
            data = {"type": type_name, "sequence_number": self._sequence_number, **fields}
            self._events.append(f"event: {type_name}\n{format_sse_event(data)}")
            self._sequence_number += 1

    def _drain_events(self) -> str:
        events, self._events = self._events, []
        return "".join(events)


def _build_message() -> Json:
    return {"type": "message", "id": generate_id("msg_"), "role": "assistant", "content": []}


def _build_response(generation: Generation, body: ResponsesRequest) -> Json:
    echoed_fields = {
        "instructions",
        "max_output_tokens",
        "metadata",
        "parallel_tool_calls",
        "previous_response_id",
    }
    echoed_fields |= {"max_tool_calls", "reasoning", "store", "tools", "top_logprobs"}
    sampling = generation.processed_request.requests[0].sampling
    text_format = body.text.format
    format_fields = None if text_format.type == "json_schema" else {"type"}
    return {
        "id": generate_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": generation.processed_request.model_name,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "truncation": "disabled",
        "temperature": sampling.temperature if body.temperature is None else body.temperature,
        "top_p": sampling.top_p if body.top_p is None else body.top_p,
        "text": {"format": text_format.model_dump(mode="json", include=format_fields, by_alias=True)},
        "decoding": generation.processed_request.decoding,
        **body.model_dump(mode="json", include=echoed_fields),
        **body.model_dump(mode="json", include={"tool_choice"}, exclude_none=True),
    }
