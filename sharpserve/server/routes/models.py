"""/v1/models. The one model is listed by its name, then with each supported method's suffix."""

from fastapi import Request, Response

from sharpserve.server.errors import ApiError
from sharpserve.server.http.responses import build_json_response
from sharpserve.server.http.router import create_router
from sharpserve.server.serialization import Json
from sharpserve.server.state import ServerState

router = create_router()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return build_json_response(
        {"object": "list", "data": _describe_models(ServerState.from_connection(request))}
    )


@router.get("/v1/models/{model_id:path}")
async def retrieve_model(model_id: str, request: Request) -> Response:
    for model in _describe_models(ServerState.from_connection(request)):
        if model["id"] == model_id:
            return build_json_response(model)
    raise ApiError(404, "No such model. /v1/models lists them.", param="model", code="model_not_found")


def _describe_models(state: ServerState) -> list[Json]:
    processor = state.require_input_processor()
    common_fields = {
        "object": "model",
        "created": state.start_time,
        "owned_by": "sharpserve",
        "max_model_len": processor.model.max_model_len,
        "supports_grounding": processor.model.grounding_detector.is_fitted,
    }
    suffixes = ("", *(f":{method}" for method in processor.model.method_names))
    return [{"id": processor.model_name + suffix} | common_fields for suffix in suffixes]
