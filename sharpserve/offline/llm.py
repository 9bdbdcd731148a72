"""`sharpserve.LLM`: the HTTP API's requests as blocking calls on lists of inputs."""

import difflib
import os
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from sharpserve.engine.config import EngineConfig
from sharpserve.errors import InvalidRequestError, StartupError
from sharpserve.offline.endpoints import CHAT, COMPLETIONS, CONFIDENCE, Endpoint
from sharpserve.offline.results import ChatCompletion, ChatMessage, Completion, ScoredAnswer
from sharpserve.offline.runner import OfflineRunner, PreparedRequest, build_progress_bar
from sharpserve.server.errors import ApiError
from sharpserve.vllm_flags import VLLM_FLAGS, check_vllm_flag

Result = TypeVar("Result")
Conversation = Sequence[Mapping[str, Any] | ChatMessage]


class GenerationError(RuntimeError):
    """The engine failed on some inputs. `results` has None for those, and the results of all others."""

    def __init__(self, message: str, results: list[Any]) -> None:
        super().__init__(message)
        self.results = results


class LLM:
    """A model that is loaded in this process. `engine_flags` are the engine flags of `sharpserve serve`.

    Each method takes a list of inputs, and the fields of its HTTP route as keywords. An input can also be a
    dictionary of fields, which override the keywords. All inputs are validated before any is run.
    """

    def __init__(self, model: str | os.PathLike[str], **engine_flags: Any) -> None:
        _check_keywords(engine_flags, {*EngineConfig.model_fields, *VLLM_FLAGS}, "LLM()")
        for name in VLLM_FLAGS:
            if (value := engine_flags.pop(name, None)) is not None:
                check_vllm_flag(name, value, name)
        paths = {
            name: os.fspath(flag) for name, flag in engine_flags.items() if isinstance(flag, os.PathLike)
        }
        try:
            config = EngineConfig(model=os.fspath(model), **engine_flags | paths)
        except ValidationError as error:
            problem = error.errors()[0]
            message = problem["msg"].removeprefix("Value error, ")
            raise StartupError(f"{problem['loc'][0]}: {message}.") from None
        self._runner = OfflineRunner(config)
        self._finalizer = weakref.finalize(self, self._runner.close)

    def chat(
        self,
        conversations: Iterable[Conversation | Mapping[str, Any]],
        *,
        progress: bool = True,
        **fields: Any,
    ) -> list[ChatCompletion]:
        """Answers each conversation, as /v1/chat/completions does."""
        inputs = _Inputs(CHAT, "conversations", "messages", conversations, fields)
        return self._run_inputs(inputs, ChatCompletion, progress)

    def complete(
        self,
        prompts: Iterable[str | Sequence[int] | Mapping[str, Any]],
        *,
        progress: bool = True,
        **fields: Any,
    ) -> list[Completion]:
        """Continues each prompt, a text or a list of token ids, as /v1/completions does."""
        inputs = _Inputs(COMPLETIONS, "prompts", "prompt", prompts, fields)
        return self._run_inputs(inputs, Completion, progress)

    def score(
        self,
        conversations: Iterable[Conversation | Mapping[str, Any]],
        *,
        progress: bool = True,
        **fields: Any,
    ) -> list[ScoredAnswer]:
        """Scores the assistant message that ends each conversation, as /v1/confidence does."""
        inputs = _Inputs(CONFIDENCE, "conversations", "messages", conversations, fields)
        return self._run_inputs(inputs, ScoredAnswer, progress)

    def close(self) -> None:
        """Stops the engine and frees the model's memory. Garbage collection of the `LLM` does the same."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _run_inputs(self, inputs: "_Inputs", result_type: type[Result], progress: bool) -> list[Result]:
        if not self._finalizer.alive:
            raise RuntimeError("This LLM is closed.")
        runner, adapter, input_count = self._runner, _ADAPTERS[result_type], len(inputs.items)
        results: list[Any] = [None] * input_count
        errors: dict[int, str] = {}
        with (
            closing(runner.run_requests(inputs.prepare_requests(runner, progress))) as responses,
            build_progress_bar("Generating", input_count, is_enabled=progress) as progress_bar,
        ):
            for index, response in responses:
                if isinstance(response, ApiError):
                    errors[index] = response.message
                else:
                    results[index] = adapter.validate_python(response)
                progress_bar.update()
        if errors:
            index = min(errors)
            message = f"{len(errors)} of {input_count} inputs failed. {inputs.name}[{index}]: {errors[index]}"
            raise GenerationError(message, results)
        return results


_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    result_type: TypeAdapter(result_type) for result_type in (ChatCompletion, Completion, ScoredAnswer)
}


class _Inputs:
    """The arguments of one call. `name` is its first parameter, and each item is the body's `field_name`."""

    def __init__(
        self,
        endpoint: Endpoint[Any],
        name: str,
        field_name: str,
        items: Iterable[Any],
        fields: dict[str, Any],
    ) -> None:
        if isinstance(items, str | bytes | Mapping):
            raise TypeError(f"{name} must be a list of inputs. Wrap a single input in a list.")
        # The schema rejects an unsupported field itself, and names its replacement.
        self._field_names = {*endpoint.body_type.model_fields, *endpoint.body_type.unsupported}
        _check_keywords(fields, self._field_names - {field_name}, "The call")
        self.name, self.items = name, list(items)
        self._endpoint, self._field_name, self._fields = endpoint, field_name, fields

    def prepare_requests(
        self, runner: OfflineRunner, progress: bool
    ) -> Iterator[tuple[int, PreparedRequest]]:
        """Validates all now. To bound memory it keeps only the first few, and prepares the others again."""
        retained: deque[PreparedRequest] = deque()
        with build_progress_bar("Validating", len(self.items), is_enabled=progress) as progress_bar:
            for index in range(len(self.items)):
                request = self._prepare_request(runner, index)
                if index < 2 * runner.max_choices_in_flight:
                    retained.append(request)
                progress_bar.update()
        return (
            (index, retained.popleft() if retained else self._prepare_request(runner, index))
            for index in range(len(self.items))
        )

    def _prepare_request(self, runner: OfflineRunner, index: int) -> PreparedRequest:
        item, label = self.items[index], f"{self.name}[{index}]"
        if not isinstance(item, Mapping):
            item = {self._field_name: item}
        elif self._field_name not in item:
            message = f"{label} is a dictionary without {self._field_name!r}. Wrap a single input in a list."
            raise InvalidRequestError(message, self._field_name)
        _check_keywords(item, self._field_names, label)
        try:
            # The round trip converts tuples and message objects, and rejects text that isn't valid Unicode.
            fields = from_json(to_json({**self._fields, **item}))
        except (PydanticSerializationError, ValueError) as error:
            raise InvalidRequestError(f"{label}: {error}", None) from None
        request = runner.prepare_request(self._endpoint, fields)
        if isinstance(request, ApiError):
            raise InvalidRequestError(f"{label}: {request.message}", request.param, request.code)
        return request


def _check_keywords(names: Iterable[str], valid_names: Collection[str], subject: str) -> None:
    """HTTP ignores unknown fields, since proxies add their own. Here one is always a mistake."""
    for name in names:
        if name not in valid_names:
            matches = difflib.get_close_matches(str(name), valid_names, n=1)
            suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
            raise TypeError(f"{subject} got an unexpected keyword {name!r}.{suggestion}")
