"""`ApiError`, which has OpenAI's error envelope, and the conversion of other exceptions to it."""

import logging
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from sharpserve.errors import InvalidRequestError

logger = logging.getLogger(__name__)

RETRY_HEADERS = {"retry-after": "1"}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_MAX_MESSAGE_LENGTH = 1000  # A message can quote the request.


class ApiError(Exception):
    def __init__(
        self,
        status_code: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = status_code
        self.message = message[:_MAX_MESSAGE_LENGTH]
        self.param = param and param[:_MAX_MESSAGE_LENGTH]
        self.code = code
        self.headers = headers

    def __str__(self) -> str:
        return self.message

    def build_envelope(self) -> dict[str, Any]:
        type_ = _TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.message, "type": type_, "param": self.param, "code": self.code}}


def build_queue_full_error(message: str) -> ApiError:
    return ApiError(429, message, code="queue_full", headers=RETRY_HEADERS)


def convert_to_api_error(error: Exception) -> ApiError:
    """Logs an unexpected exception, and converts it to a 500."""
    match error:
        case ApiError():
            return error
        case InvalidRequestError(code="context_length_exceeded"):
            # LangChain looks for the code in the exception's text, where the SDK puts only the message.
            return ApiError(400, f"{error} ({error.code})", param=error.param, code=error.code)
        case InvalidRequestError():
            return ApiError(400, str(error), param=error.param, code=error.code)
    # Omit the exception's message, which may quote a prompt or an output.
    logger.error("Unexpected %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, "The server failed on this request. Its log has the details.", code="internal_error")


def convert_validation_errors(errors: Sequence[Mapping[str, Any]], body: Any) -> ApiError:
    """`errors` is the result of pydantic's `ValidationError.errors()` for `body`."""
    # A union fails once for each member. The deepest error comes from the member that the client meant.
    path, error = max(
        ((_find_error_path(error, body), error) for error in errors),
        key=lambda entry: (len(entry[0]), not entry[1]["type"].endswith("_type")),
    )
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, InvalidRequestError):
        path, message = [*path, cause.param] if cause.param else path, str(cause)
    elif not path:
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    else:
        message = f"{error['msg']}."
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
    return ApiError(400, f"{param}: {message}", param=param)


def _find_error_path(error: Mapping[str, Any], body: Any) -> list[str | int]:
    """The keys and indices of `error["loc"]`, without the names of union members."""
    location = list(error["loc"])
    path: list[str | int] = []
    for key in location:
        if _has_key(body, key):
            path.append(key)
            body = body[key]
    if error["type"] == "missing" and location and path[-1:] != location[-1:]:
        path.append(location[-1])
    return path


def _has_key(value: Any, key: str | int) -> bool:
    if isinstance(value, Mapping):
        return key in value
    return isinstance(value, Sequence) and isinstance(key, int) and key < len(value)
