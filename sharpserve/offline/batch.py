"""The `batch` command. The output file is its only state: a result's `id` is a hash of its input line."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import lock_descriptor
from pydantic_core import from_json

from sharpserve.engine.config import EngineConfig
from sharpserve.offline.config import BatchConfig, BatchError
from sharpserve.offline.endpoints import ENDPOINTS
from sharpserve.offline.runner import OfflineRunner, PreparedRequest, build_progress_bar
from sharpserve.server.errors import ApiError
from sharpserve.server.serialization import Json, generate_id, parse_json, to_json


@dataclass
class BatchSummary:
    resumed_count: int = 0  # Results that an earlier run wrote.
    new_count: int = 0
    failed_count: int = 0  # Among both.


class _InputLine(NamedTuple):
    result_id: str
    custom_id: str | None
    request: Any
    error: Json | None  # Set if the line is not a request. An invalid `body` gets a 4xx response instead.


def run_batch(config: BatchConfig, engine_config: EngineConfig) -> BatchSummary:
    input_file, output_file = config.input_file, config.output_file
    model_key = to_json([engine_config.model, config.served_model_name])
    pending_ids = _collect_result_ids(input_file, model_key)
    with _open_output(output_file, input_file) as output:
        summary = _resume_output(output, pending_ids, config)
        if not pending_ids:
            return summary
        lines = (line for line in _read_input(input_file, model_key) if line.result_id in pending_ids)
        with (
            closing(OfflineRunner(engine_config, config.served_model_name)) as runner,
            closing(runner.run_requests((line, _prepare_line(runner, line)) for line in lines)) as results,
            build_progress_bar("Generating", len(pending_ids)) as progress_bar,
        ):
            for line, response in results:
                if isinstance(response, ApiError) and response.status_code == 503:
                    raise BatchError("The engine has failed. Run the same command again to resume.")
                result = _build_result(line, response)
                _append_result(output, result)
                summary.new_count += 1
                summary.failed_count += _is_failure(result)
                progress_bar.update()
    return summary


def _collect_result_ids(path: Path, model_key: str) -> set[str]:
    result_ids, first_error, has_request = set(), None, False
    for line in _read_input(path, model_key):
        result_ids.add(line.result_id)
        first_error = first_error or line.error
        has_request |= line.error is None
    if first_error and not has_request:  # Another format or encoding.
        raise BatchError(f"{path} has no request in the Batch format (UTF-8 JSONL). {first_error['message']}")
    return result_ids


def _read_input(path: Path, model_key: str) -> Iterator[_InputLine]:
    line_numbers: dict[str, int] = {}  # By custom_id.
    try:
        if path.exists() and not path.is_file():
            raise BatchError(f"The input, {path}, must be a regular file, since it is read twice.")
        # With surrogateescape, invalid UTF-8 fails only its own line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line_number, text in enumerate(file, start=1):
                if content := text.strip().encode(errors="surrogateescape"):
                    yield _parse_line(content, line_number, line_numbers, model_key)
    except OSError as error:
        raise BatchError(f"Can't read {path}: {error.strerror}.") from None


def _parse_line(content: bytes, line_number: int, line_numbers: dict[str, int], model_key: str) -> _InputLine:
    # It stays None in the error of a duplicate, so that a lookup by custom_id finds the first line's result.
    custom_id = None
    try:
        request = parse_json(content)
        custom_id = _register_custom_id(request, line_number, line_numbers)
        if request.get("method", "POST") != "POST":
            raise ApiError(400, "method must be POST.", code="invalid_method")
        if not isinstance(request.get("url"), str) or request["url"] not in ENDPOINTS:
            raise ApiError(400, f"url must be one of: {', '.join(ENDPOINTS)}.", code="invalid_url")
        if not isinstance(request.get("body"), dict):
            raise ApiError(400, "body must be a JSON object.", code="invalid_body")
    except ApiError as error:
        # Invalid lines can be identical, so their ids include the line number.
        result_id = _compute_result_id(f"{model_key}{line_number}", content)
        message = f"Line {line_number}: {error.message}"
        return _InputLine(result_id, custom_id, None, {"code": error.code, "message": message})
    return _InputLine(_compute_result_id(model_key, content), custom_id, request, None)


def _register_custom_id(request: Any, line_number: int, line_numbers: dict[str, int]) -> str:
    if not isinstance(request, dict):
        raise ApiError(400, "A request must be a JSON object.", code="invalid_json")
    custom_id = request.get("custom_id")
    if not isinstance(custom_id, str) or not custom_id:
        raise ApiError(400, "custom_id must be a non-empty string.", code="invalid_custom_id")
    if (first_line_number := line_numbers.setdefault(custom_id, line_number)) != line_number:
        message = f"Line {first_line_number} already has the custom_id {custom_id!r}."
        raise ApiError(400, message, code="duplicate_custom_id")
    return custom_id


def _compute_result_id(key: str, content: bytes) -> str:
    return "batch_req_" + hashlib.sha256(f"{key}\n".encode() + content).hexdigest()[:32]


def _prepare_line(runner: OfflineRunner, line: _InputLine) -> PreparedRequest | ApiError:
    if line.error:
        return ApiError(400, line.error["message"])
    return runner.prepare_request(ENDPOINTS[line.request["url"]], line.request["body"])


def _build_result(line: _InputLine, response: Json | ApiError) -> Json:
    status, body = (
        (response.status_code, response.build_envelope())
        if isinstance(response, ApiError)
        else (200, response)
    )
    http_response = {"status_code": status, "request_id": generate_id("req_"), "body": body}
    return {
        "id": line.result_id,
        "custom_id": line.custom_id,
        "response": None if line.error else http_response,
        "error": line.error,
    }


def _is_failure(result: Json) -> bool:
    return not result["response"] or result["response"]["status_code"] != 200


@contextmanager
def _open_output(path: Path, input_file: Path) -> Iterator[BinaryIO]:
    """Locks the file. It is unbuffered, so that a kill can truncate only the last line."""
    with ExitStack() as stack:
        with _report_write_errors(path):
            if path.exists() and not path.is_file():
                raise BatchError(f"The output, {path}, must be a regular file, since a run resumes from it.")
            if path.exists() and path.samefile(input_file):
                raise BatchError(f"The output, {path}, is the input file. Choose another --output-file.")
            output = stack.enter_context(path.open("a+b", buffering=0))
            if not lock_descriptor(output.fileno(), blocking=False):
                raise BatchError(
                    f"Another run is writing to {path}. Wait for it, or choose another --output-file."
                )
        yield output
        with _report_write_errors(path):
            os.fsync(output.fileno())


@contextmanager
def _report_write_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Can't write to {path}: {error.strerror}. Once that is fixed, the same command resumes."
        raise BatchError(message) from None


def _resume_output(output: BinaryIO, pending_ids: set[str], config: BatchConfig) -> BatchSummary:
    """Removes the ids of existing results from `pending_ids`, and deletes a truncated last line."""
    summary, size = BatchSummary(), 0
    with _report_write_errors(config.output_file), config.output_file.open("rb") as file:
        for line_number, content in enumerate(file, start=1):
            if not content.endswith(b"\n") and _is_truncated_result(content, pending_ids):
                output.truncate(size)
                break
            size += len(content)
            if content.isspace():
                continue
            try:
                result = from_json(content)
                pending_ids.remove(result["id"])
                summary.failed_count += _is_failure(result)
            except (ValueError, LookupError, TypeError):
                raise BatchError(
                    f"Line {line_number} of {config.output_file} is not a result of {config.input_file} with "
                    "this model. Choose another --output-file, or delete that line if its request was edited."
                ) from None
            summary.resumed_count += 1
            if not content.endswith(b"\n"):  # Another program has rewritten the file.
                output.write(b"\n")
    return summary


def _is_truncated_result(content: bytes, pending_ids: set[str]) -> bool:
    starts = (b'{"id":"%s"' % result_id.encode() for result_id in pending_ids)
    return any(start.startswith(content[: len(start)]) for start in starts)


def _append_result(output: BinaryIO, result: Json) -> None:
    content = memoryview(f"{to_json(result)}\n".encode())
    with _report_write_errors(output.name):
        while content:  # A write is partial when the disk fills up.
            content = content[output.write(content) :]
