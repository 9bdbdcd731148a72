"""/v1/completions"""

from fastapi import Request, Response

from sharpserve.server.http.router import create_router
from sharpserve.server.http.streaming import GenerationResponse
from sharpserve.server.outputs.completions import CompletionRenderer
from sharpserve.server.schemas.completions import CompletionRequest
from sharpserve.server.state import ServerState

router = create_router()


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    state = ServerState.from_connection(request)
    generation = await state.prepare_generation(
        request, body, lambda processor: processor.process_completion(body)
    )
    renderer = CompletionRenderer(generation, body)
    return GenerationResponse(state, generation, renderer.render_response, renderer if body.stream else None)
