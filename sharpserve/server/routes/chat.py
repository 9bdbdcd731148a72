"""/v1/chat/completions"""

from fastapi import Request, Response

from sharpserve.server.http.router import create_router
from sharpserve.server.http.streaming import GenerationResponse
from sharpserve.server.outputs.chat import ChatRenderer
from sharpserve.server.schemas.chat import ChatRequest
from sharpserve.server.state import ServerState

router = create_router()


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
    state = ServerState.from_connection(request)
    generation = await state.prepare_generation(request, body, lambda processor: processor.process_chat(body))
    renderer = ChatRenderer(generation, body)
    return GenerationResponse(state, generation, renderer.render_response, renderer if body.stream else None)
