"""Runs request bodies on an engine of this process, with a bounded number in flight."""

import gc
import queue
import sys
from collections.abc import Generator, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from pydantic import ValidationError
from tqdm import tqdm

from sharpserve.engine.client.base import EngineClient
from sharpserve.engine.client.threaded import ThreadedEngineClient
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.outputs import Event, Finished, OutputCallback
from sharpserve.engine.startup import build_engine
from sharpserve.errors import InvalidRequestError
from sharpserve.offline.endpoints import Endpoint
from sharpserve.server.errors import ApiError, convert_to_api_error, convert_validation_errors
from sharpserve.server.inputs.processor import InputProcessor, ProcessedRequest
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.serialization import Json

Key = TypeVar("Key")

_PROGRESS_DELAY_SECONDS = 2


class PreparedRequest(NamedTuple):
    endpoint: Endpoint[Any]
    body: Any
    processed_request: ProcessedRequest


def build_progress_bar(description: str, total: int, *, is_enabled: bool = True) -> tqdm:
    """It appears on standard error only if the work takes longer than `_PROGRESS_DELAY_SECONDS`."""
    # Requests finish in bursts, so the estimate uses the overall rate (smoothing=0).
    options = {
        "unit": "req",
        "delay": _PROGRESS_DELAY_SECONDS,
        "mininterval": 1,
        "miniters": 1,
        "smoothing": 0,
    }
    return tqdm(desc=description, total=total, disable=not is_enabled, **options)


def start_engine(config: EngineConfig) -> EngineClient:
    """The engine gets its own thread, so that a KeyboardInterrupt can never interrupt a step."""
    if config.interleaved_prefill_tokens is None:  # Inter-token latency doesn't matter without streaming.
        config = config.model_copy(update={"interleaved_prefill_tokens": sys.maxsize})
    engine = ThreadedEngineClient(partial(build_engine, config))
    engine.start()
    try:
        engine.wait_until_ready()
    except BaseException:
        engine.stop()
        raise
    gc.unfreeze()  # The client froze the whole heap, which would leak the caller's objects.
    return engine


class OfflineRunner:
    """Thread-safe, and independent of asyncio."""

    def __init__(self, config: EngineConfig, served_model_name: str | None = None) -> None:
        self._engine = start_engine(config)
        model = self._engine.model
        self._processor = InputProcessor(model, served_model_name or model.name)
        # One full batch runs while another waits, so that the engine never waits for this thread.
        self.max_choices_in_flight = 2 * config.get_max_num_seqs(use_gpu=True)

    def close(self) -> None:
        self._engine.stop()
        gc.collect()
        torch.cuda.empty_cache()

    def prepare_request(self, endpoint: Endpoint[Any], fields: Json) -> PreparedRequest | ApiError:
        """Validates and tokenizes. An invalid request gives the error that the route would send."""
        try:
            if fields.get("stream"):
                raise InvalidRequestError("stream: Only the server can stream.", "stream")
            body = endpoint.body_type.model_validate(fields)
            return PreparedRequest(endpoint, body, endpoint.process_body(self._processor, body))
        except ValidationError as error:
            return convert_validation_errors(error.errors(), fields)
        except Exception as error:
            return convert_to_api_error(error)

    def run_requests(
        self, requests: Iterable[tuple[Key, PreparedRequest | ApiError]]
    ) -> Generator[tuple[Key, Json | ApiError], None, None]:
        """Reads `requests` lazily, and yields responses as they finish. Closing it aborts the rest."""
        in_flight: dict[Generation, tuple[Key, PreparedRequest]] = {}
        ended: queue.SimpleQueue[Generation] = queue.SimpleQueue()
        choice_count = 0

        def dispatch_event(generation: Generation, on_output: OutputCallback, event: Event) -> None:
            # It runs on the engine's thread. Waking the caller for each token would contend for the GIL.
            on_output(event)
            if isinstance(event, Finished) and not generation.is_running:
                ended.put(generation)

        def collect_responses(max_choice_count: int) -> Generator[tuple[Key, Json | ApiError], None, None]:
            nonlocal choice_count
            while choice_count > max_choice_count or not ended.empty():
                generation = ended.get()
                if generation in in_flight:  # A failed one is queued again for each aborted choice.
                    key, request = in_flight.pop(generation)
                    choice_count -= generation.choice_count
                    yield key, _render_response(generation, request)

        try:
            for key, request in requests:
                if isinstance(request, ApiError):
                    yield key, request
                    continue
                generation = Generation(request.processed_request, self._engine)
                in_flight[generation] = key, request
                choice_count += generation.choice_count
                generation.start(partial(dispatch_event, generation), is_streaming=False)
                yield from collect_responses(self.max_choices_in_flight)
            yield from collect_responses(0)
        finally:
            # In reverse, or the engine would start waiting requests as the running ones are aborted.
            for generation in reversed(in_flight):
                generation.abort(ApiError(499, "The request was aborted."))


def _render_response(generation: Generation, request: PreparedRequest) -> Json | ApiError:
    try:
        outputs = generation.collect_outputs()
    except ApiError as error:
        return error
    return request.endpoint.build_renderer(generation, request.body).render_response(outputs)
