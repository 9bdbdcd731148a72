"""The routes that run without a server: for each URL, its body schema and its input and output code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from sharpserve.server.inputs.processor import InputProcessor, ProcessedRequest
from sharpserve.server.inputs.scoring import process_confidence_request
from sharpserve.server.outputs.chat import ChatRenderer
from sharpserve.server.outputs.completions import CompletionRenderer
from sharpserve.server.outputs.generation import Generation, Renderer
from sharpserve.server.outputs.scoring import ScoringRenderer
from sharpserve.server.responses.conversation import Conversation
from sharpserve.server.responses.renderer import ResponseRenderer
from sharpserve.server.responses.store import ResponseStore
from sharpserve.server.schemas.chat import ChatRequest
from sharpserve.server.schemas.completions import CompletionRequest
from sharpserve.server.schemas.inspection import ConfidenceRequest
from sharpserve.server.schemas.responses import ResponsesRequest

Body = TypeVar("Body", bound=BaseModel)


@dataclass(frozen=True)
class Endpoint(Generic[Body]):
    body_type: type[Body]
    process_body: Callable[[InputProcessor, Body], ProcessedRequest]
    build_renderer: Callable[[Generation, Body], Renderer]


def _process_response(processor: InputProcessor, body: ResponsesRequest) -> ProcessedRequest:
    # The requests of a batch are independent, so no response is stored and no reference resolves.
    return Conversation(body, ResponseStore(capacity=0), max_bytes=0).process_input(processor)


CHAT = Endpoint(ChatRequest, InputProcessor.process_chat, ChatRenderer)
COMPLETIONS = Endpoint(CompletionRequest, InputProcessor.process_completion, CompletionRenderer)
CONFIDENCE = Endpoint(
    ConfidenceRequest, process_confidence_request, lambda generation, _: ScoringRenderer(generation)
)
ENDPOINTS: dict[str, Endpoint[Any]] = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/responses": Endpoint(ResponsesRequest, _process_response, ResponseRenderer),
    "/v1/confidence": CONFIDENCE,
}
