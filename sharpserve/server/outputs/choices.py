"""The response format that chat and text completions share: a list of choices, in a body or in chunks."""

import time
from abc import ABC, abstractmethod

from sharpserve.server.errors import ApiError
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.confidence import ConfidenceRenderer
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.schemas.common import StreamOptions
from sharpserve.server.serialization import SSE_DONE, Json, format_sse_event, generate_id, to_json


class ChoicesRenderer(ABC):
    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, generation: Generation, options: StreamOptions) -> None:
        processed = generation.processed_request
        self._generation = generation
        self._options = options
        self._header = {
            "id": generate_id(self.id_prefix),
            "created": int(time.time()),
            "model": processed.model_name,
        }
        self._decoding = processed.decoding
        self._confidence_renderers = [
            ConfidenceRenderer(processed.token_bytes_table, request)
            for request in generation.choice_requests
            if request.confidence
        ]
        # The fields that every chunk repeats are serialized once.
        self._chunk_prefix = f'data: {to_json(self._header | {"object": self.chunk_object})[:-1]},"choices":'
        self._first_chunk_fields = f',"decoding":{to_json(self._decoding)}'

    @abstractmethod
    def render_choice(self, output: CompletionOutput) -> Json: ...

    def render_confidence(self, delta: CompletionOutput) -> Json:
        """The field that `delta` adds to its choice, if any. Call it once for each delta, in order."""
        renderers = self._confidence_renderers
        confidence = renderers[delta.index].render_delta(delta) if renderers else None
        return {"confidence": confidence} if confidence else {}

    def render_response(self, outputs: list[CompletionOutput]) -> Json:
        return self._header | {
            "object": self.response_object,
            "choices": [self.render_choice(output) for output in outputs],
            "usage": self._generation.usage.serialize(),
            "decoding": self._decoding,
        }

    def render_chunk(self, *choices: Json) -> str:
        # The SDK keeps custom keys from the first chunk only.
        fields, self._first_chunk_fields = self._first_chunk_fields, ""
        if self._options.continuous_usage_stats or not choices:
            fields += f',"usage":{to_json(self._generation.usage.serialize())}'
        return f"{self._chunk_prefix}{to_json(choices)}{fields}}}\n\n"

    def render_stream_end(self) -> str:
        return (self.render_chunk() if self._options.include_usage else "") + SSE_DONE

    def render_stream_error(self, error: ApiError) -> str:
        return format_sse_event(error.build_envelope()) + SSE_DONE
