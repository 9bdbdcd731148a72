"""Builds the FastAPI application from the routes and the middleware."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from sharpserve.server.http.host_check import HostCheckMiddleware, get_allowed_hosts
from sharpserve.server.http.middleware import (
    AccessLogMiddleware,
    AuthenticationMiddleware,
    BodyLimitMiddleware,
    ErrorMiddleware,
)
from sharpserve.server.http.responses import build_error_response
from sharpserve.server.routes import (
    activations,
    chat,
    completions,
    confidence,
    models,
    monitoring,
    playground,
    responses,
    tokenizer,
)
from sharpserve.server.state import ServerState


async def _handle_exception(request: Request, error: Exception) -> Response:
    return build_error_response(error)


def create_app(state: ServerState) -> FastAPI:
    config = state.config
    middleware = [Middleware(AccessLogMiddleware, state.metrics)]  # The outermost comes first.
    if allowed_hosts := get_allowed_hosts(config):
        middleware.append(Middleware(HostCheckMiddleware, allowed_hosts))
    if config.allowed_origins:
        # Outside authentication: a preflight request has no key, and a page must be able to read a 401.
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=[origin.strip().rstrip("/") for origin in config.allowed_origins.split(",")],
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["x-request-id", "retry-after"],
            )
        )
    middleware.append(Middleware(ErrorMiddleware))
    if config.api_key:
        public_paths = {"/health", *playground.STATIC_FILES}
        middleware.append(Middleware(AuthenticationMiddleware, config.api_key, public_paths))
    middleware.append(Middleware(BodyLimitMiddleware, config.max_body_bytes))
    app = FastAPI(
        title="sharpserve",
        version=version("sharpserve"),
        middleware=middleware,
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), _handle_exception),
        docs_url=None,  # Both documentation pages load scripts from other hosts.
        redoc_url=None,
    )
    app.state.server_state = state
    for routes in (
        chat,
        completions,
        responses,
        confidence,
        activations,
        models,
        tokenizer,
        monitoring,
        playground,
    ):
        app.include_router(routes.router)
    return app
