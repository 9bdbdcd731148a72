"""/v1/responses"""

from fastapi import Request, Response

from sharpserve.errors import InvalidRequestError
from sharpserve.server.errors import ApiError
from sharpserve.server.http.responses import build_json_response
from sharpserve.server.http.router import create_router
from sharpserve.server.http.streaming import GenerationResponse
from sharpserve.server.responses.conversation import Conversation
from sharpserve.server.responses.renderer import ResponseRenderer
from sharpserve.server.responses.store import NOT_STORED_REASON
from sharpserve.server.schemas.responses import ResponsesRequest
from sharpserve.server.state import ServerState

router = create_router()


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, request: Request) -> Response:
    state = ServerState.from_connection(request)
    conversation = Conversation(body, state.response_store, state.config.max_body_bytes)
    generation = await state.prepare_generation(request, body, conversation.process_input)
    renderer = ResponseRenderer(generation, body, on_complete=conversation.store_response)
    return GenerationResponse(state, generation, renderer.render_response, renderer if body.stream else None)


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, request: Request, stream: bool = False) -> Response:
    if stream:
        raise InvalidRequestError("A stored response can't be streamed again.", "stream")
    stored = ServerState.from_connection(request).response_store.get(response_id)
    if stored is None:
        raise _build_not_found_error()
    return build_json_response(stored.response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, request: Request) -> Response:
    if not ServerState.from_connection(request).response_store.delete(response_id):
        raise _build_not_found_error()
    return build_json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _build_not_found_error() -> ApiError:
    return ApiError(404, f"No such response. {NOT_STORED_REASON}", param="response_id", code="not_found")
