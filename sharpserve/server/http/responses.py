"""JSON responses, including the error response for each exception."""

from collections.abc import Mapping

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sharpserve.server.errors import ApiError, convert_to_api_error, convert_validation_errors
from sharpserve.server.serialization import Json, to_json


def build_json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


def build_error_response(exception: Exception) -> Response:
    error = _convert_exception(exception)
    return build_json_response(error.build_envelope(), error.status_code, error.headers)


def _convert_exception(exception: Exception) -> ApiError:
    match exception:
        case HTTPException(__cause__=ApiError() as cause):  # FastAPI wraps errors from reading the body.
            return cause
        case HTTPException():
            return ApiError(exception.status_code, f"{exception.detail}.", headers=exception.headers)
        case RequestValidationError():
            # FastAPI prefixes each location with its source, such as "body" or "query".
            source, *location = (first := exception.errors()[0])["loc"]
            if source != "body":
                return ApiError(400, f"{location[0]}: {first['msg']}.", param=location[0])
            errors = [error | {"loc": error["loc"][1:]} for error in exception.errors()]
            return convert_validation_errors(errors, exception.body)
    return convert_to_api_error(exception)
