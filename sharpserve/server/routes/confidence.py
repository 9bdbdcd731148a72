"""/v1/confidence"""

from functools import partial

from fastapi import Request, Response

from sharpserve.server.http.router import create_router
from sharpserve.server.http.streaming import GenerationResponse
from sharpserve.server.inputs.scoring import process_confidence_request
from sharpserve.server.outputs.scoring import ScoringRenderer
from sharpserve.server.schemas.inspection import ConfidenceRequest
from sharpserve.server.state import ServerState

router = create_router()


@router.post("/v1/confidence")
async def score_answer(body: ConfidenceRequest, request: Request) -> Response:
    """The probability that the conversation's last message is correct."""
    state = ServerState.from_connection(request)
    generation = await state.prepare_generation(request, body, partial(process_confidence_request, body=body))
    return GenerationResponse(state, generation, ScoringRenderer(generation).render_response)
