"""/health and /metrics"""

from fastapi import Request, Response
from prometheus_client.exposition import choose_encoder

from sharpserve.server.http.responses import build_json_response
from sharpserve.server.http.router import create_router
from sharpserve.server.state import ServerState

router = create_router()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def check_health(request: Request) -> Response:
    """200 if the server accepts requests. 503 while it loads or drains, and once its engine has failed."""
    ServerState.from_connection(request).require_input_processor()
    return build_json_response({"status": "ok"})


@router.get("/metrics", response_class=Response)
async def export_metrics(request: Request) -> Response:
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(ServerState.from_connection(request).metrics.registry), media_type=content_type)
