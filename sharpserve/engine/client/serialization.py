"""The encoding of requests and outputs for a child process or a replica."""

import io
import pickle
import time
from typing import Any, NamedTuple

from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.confidence.trace import TokenStats
from sharpserve.engine.outputs import Event, Logprobs, Token
from sharpserve.engine.request import EngineRequest
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.structured_output.grammar import LarkGrammar
from sharpserve.engine.text.detokenizer import TokenBytesTable, get_token_bytes_table

EncodedOutput = Event | tuple[Any, ...]


class AddCommand(NamedTuple):
    request_id: int
    has_grammar: bool
    payload: bytes  # From `serialize_request`.
    arrival_time: float  # `time.perf_counter` is one clock for all processes of a machine.


class AbortCommand(NamedTuple):
    request_id: int
    has_grammar: bool


def encode_output(output: Event) -> EncodedOutput:
    """A `Token` becomes plain tuples, which pickle writes several times faster than instances of a class."""
    if type(output) is not Token:
        return output
    token_id, text, logprobs, is_changed, timestamp, is_stop, stats, index, *grounding = output
    logprob_values, stats_values = logprobs and logprobs[:], stats and stats[:]
    return token_id, text, logprob_values, is_changed, timestamp, is_stop, stats_values, index, *grounding


def decode_output(encoded: EncodedOutput, clock_offset: float = 0.0) -> Event:
    if not isinstance(encoded, tuple):
        return encoded
    token_id, text, logprobs, is_changed, timestamp, is_stop, stats, index, *grounding = encoded
    logprobs, stats = logprobs and Logprobs(*logprobs), stats and TokenStats(*stats)
    timestamp += clock_offset
    return Token(token_id, text, logprobs, is_changed, timestamp, is_stop, stats, index, *grounding)


def serialize_outputs(outputs: list[Event]) -> bytes:
    """For an `OutputDeserializer` on another machine."""
    return pickle.dumps((time.perf_counter(), list(map(encode_output, outputs))))


class OutputDeserializer:
    """Deserializes one request's outputs, and converts their timestamps to this machine's clock."""

    def __init__(self) -> None:
        self._clock_offset: float | None = None

    def deserialize_outputs(self, payload: bytes) -> list[Event]:
        send_time, outputs = pickle.loads(payload)
        # Measured once, so that network latency counts toward the first token, and not between tokens.
        if self._clock_offset is None:
            self._clock_offset = time.perf_counter() - send_time
        return [decode_output(output, self._clock_offset) for output in outputs]


def serialize_request(request: EngineRequest) -> bytes:
    """Its grammar must be in the initial state. As bytes, a prompt can't appear in Ray's error messages."""
    file = io.BytesIO()
    _RequestPickler(file).dump(request)
    return file.getvalue()


def deserialize_request(payload: bytes, model: ServedModel) -> EngineRequest:
    request: EngineRequest = _RequestUnpickler(payload, model).load()
    return request


class _RequestPickler(pickle.Pickler):
    """Omits native and large objects. The receiver rebuilds them from its own model."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LarkGrammar):
            return LarkGrammar, (value.lark,)
        return (type(value), ()) if isinstance(value, TokenBytesTable | GroundingDetector) else NotImplemented


class _RequestUnpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, model: ServedModel) -> None:
        super().__init__(io.BytesIO(payload))
        self._model = model

    def find_class(self, module: str, name: str) -> Any:
        class_ = super().find_class(module, name)
        if class_ is LarkGrammar:
            return self._model.grammar_compiler.compile
        if class_ is GroundingDetector:
            return lambda: self._model.grounding_detector
        return (lambda: get_token_bytes_table(self._model.tokenizer)) if class_ is TokenBytesTable else class_
