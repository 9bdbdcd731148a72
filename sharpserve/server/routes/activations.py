"""/v1/activations"""

from functools import partial

from fastapi import Request, Response

from sharpserve.server.http.router import create_router
from sharpserve.server.http.streaming import GenerationResponse
from sharpserve.server.inputs.scoring import process_activations_request
from sharpserve.server.outputs.scoring import ActivationsRenderer
from sharpserve.server.schemas.inspection import ActivationsRequest
from sharpserve.server.state import ServerState

router = create_router()


@router.post("/v1/activations")
async def compute_activations(body: ActivationsRequest, request: Request) -> Response:
    """One token's logit in every layer, at each of the prompt's last positions."""
    state = ServerState.from_connection(request)
    generation = await state.prepare_generation(
        request, body, partial(process_activations_request, body=body)
    )
    return GenerationResponse(state, generation, ActivationsRenderer(generation, body).render_response)
