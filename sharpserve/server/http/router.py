"""The router that every route is declared on."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from sharpserve.server.serialization import parse_json


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorEnvelope(BaseModel):
    error: ErrorDetail


class _StrictJsonRequest(Request):
    async def json(self) -> Any:
        return parse_json(await self.body())


class _StrictJsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            return await handle(_StrictJsonRequest(request.scope, request.receive))

        return handle_strictly


def create_router() -> APIRouter:
    # Declaring 4XX also keeps FastAPI's 422, which is never sent, out of the OpenAPI document.
    errors: dict[int | str, dict[str, Any]] = {status: {"model": ErrorEnvelope} for status in ("4XX", "5XX")}
    return APIRouter(route_class=_StrictJsonRoute, responses=errors)
