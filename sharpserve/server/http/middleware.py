"""Middleware in plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects."""

import hashlib
import hmac
import logging
import re
import time
from collections.abc import Container

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sharpserve.server import limits
from sharpserve.server.errors import ApiError, build_queue_full_error
from sharpserve.server.http.responses import build_error_response
from sharpserve.server.metrics import Metrics
from sharpserve.server.serialization import generate_id

logger = logging.getLogger(__name__)

_SAFE_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_POLLED_ROUTES = ("/health", "/metrics")


class AccessLogMiddleware:
    """Assigns each request an id, then logs and counts its response status."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not _SAFE_REQUEST_ID.fullmatch(request_id):
            request_id = generate_id("req_")
        start_time = time.perf_counter()
        status = 499  # By convention, the client disconnected before the response started.

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        await self._app(scope, receive, send_with_id)
        # Log the route's pattern, since the path is the client's text.
        route = getattr(scope.get("route"), "path", "-")
        level = logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
        self._metrics.record_response(status)
        logger.log(level, "%s %s %d %.3fs", request_id, route, status, time.perf_counter() - start_time)


class ErrorMiddleware:
    """Sends any exception from the inner application as an error envelope."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            await build_error_response(error)(scope, receive, send)


class AuthenticationMiddleware:
    def __init__(self, app: ASGIApp, api_key: str, public_paths: Container[str]) -> None:
        self._app = app
        self._key_digest = hashlib.sha256(api_key.encode()).digest()
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self._public_paths:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            # Digests have a fixed length, so the comparison's time doesn't reveal the key's length.
            digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
            if not (hmac.compare_digest(digest, self._key_digest) and scheme.lower() == "bearer"):
                message = "The API key is missing or incorrect. Send it as Authorization: Bearer <key>."
                raise ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
        await self._app(scope, receive, send)


class BodyLimitMiddleware:
    """Limits the size of each body, and the total size of the large bodies in progress."""

    def __init__(self, app: ASGIApp, max_body_bytes: int) -> None:
        self._app = app
        self._max_body_bytes = max_body_bytes
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = reserved_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes, reserved_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))  # A chunked body declares no length.
            self._check_size(received_bytes)
            if received_bytes > max(reserved_bytes, limits.LARGE_BODY_BYTES):
                self._reserve_buffer(received_bytes - reserved_bytes)
                reserved_bytes = received_bytes
            return message

        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        try:
            await self._app(scope, receive_within_limit, send)
        finally:
            self._buffered_bytes -= reserved_bytes

    def _reserve_buffer(self, size: int) -> None:
        if self._buffered_bytes + size > limits.MAX_BUFFERED_BODIES * self._max_body_bytes:
            raise build_queue_full_error(
                "Too many requests with large bodies are in progress. Try again soon."
            )
        self._buffered_bytes += size

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            message = f"The body is larger than this server's limit of {self._max_body_bytes} bytes."
            raise ApiError(413, message, code="request_too_large")
