"""The response of /v1/chat/completions."""

from sharpserve.server.outputs.choices import ChoicesRenderer
from sharpserve.server.outputs.completion_output import CompletionOutput, ToolCallDelta
from sharpserve.server.outputs.confidence import serialize_confidence
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.outputs.grounding import render_grounding
from sharpserve.server.outputs.logprobs import ChatLogprobs
from sharpserve.server.schemas.chat import ChatRequest
from sharpserve.server.serialization import Json


class ChatRenderer(ChoicesRenderer):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, body: ChatRequest) -> None:
        super().__init__(generation, body.stream_options)
        table = generation.processed_request.token_bytes_table
        # An abstention's content is null, and the SDK would keep an empty string.
        may_abstain = body.min_confidence is not None or generation.choice_requests[0].span_checker
        self._first_delta = {"role": "assistant", "content": None if may_abstain else ""}
        self._logprobs = [
            ChatLogprobs(table, request) for request in generation.choice_requests if body.logprobs
        ]

    def render_choice(self, output: CompletionOutput) -> Json:
        content = output.text or (None if output.tool_calls or output.refusal else "")
        message: Json = {"role": "assistant", "content": content, "refusal": output.refusal}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message["tool_calls"] = [_serialize_tool_call(call) for call in output.tool_calls]
        return {
            "index": output.index,
            "message": message,
            "logprobs": self._render_logprobs(output),
            "finish_reason": output.finish_reason,
            **self.render_confidence(output),
            **render_grounding(output),
        }

    def render_stream_start(self) -> str:
        indices = range(self._generation.choice_count)
        return "".join(self.render_chunk(_build_choice(index, self._first_delta)) for index in indices)

    def render_stream_delta(self, delta: CompletionOutput) -> str:
        message: Json = {}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.text:
            message["content"] = delta.text
        if delta.tool_calls:
            message["tool_calls"] = [
                {"index": call.index} | _serialize_tool_call(call) for call in delta.tool_calls
            ]
        if delta.refusal:
            message["refusal"] = delta.refusal
        fields: Json = {}
        if (logprobs := self._render_logprobs(delta)) and logprobs["content"]:
            fields["logprobs"] = logprobs
        if not delta.finish_reason:
            fields |= self.render_confidence(delta) | render_grounding(delta)
        chunk = self.render_chunk(_build_choice(delta.index, message) | fields) if message or fields else ""
        return chunk + self._render_last_chunk(delta) if delta.finish_reason else chunk

    def _render_last_chunk(self, delta: CompletionOutput) -> str:
        # The SDK's stream helper drops a later chunk's custom keys, except those inside "delta".
        scores = {"confidence": delta.confidence, "grounding": delta.grounding}
        message = {name: serialize_confidence(score) for name, score in scores.items() if score}
        choice = _build_choice(delta.index, message, delta.finish_reason)
        return self.render_chunk(choice | self.render_confidence(delta) | render_grounding(delta))

    def _render_logprobs(self, delta: CompletionOutput) -> Json | None:
        if not self._logprobs:
            return None
        return {"content": self._logprobs[delta.index].render_entries(delta), "refusal": None}


def _build_choice(index: int, message: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": message, "logprobs": None, "finish_reason": finish_reason}


def _serialize_tool_call(call: ToolCallDelta) -> Json:
    if not call.id:  # The SDK concatenates repeated fields, so a later delta has only its arguments.
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
