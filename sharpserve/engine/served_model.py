"""The served model's metadata, and the validation of methods and requests against it. Thread-safe."""

import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from transformers import PreTrainedTokenizerBase

from sharpserve.confidence.answer_scores import Detector
from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.decoding.base import Method, ModelInfo
from sharpserve.decoding.registry import METHODS
from sharpserve.engine.profiles.store import MethodSettings
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.sampling_defaults import SamplingDefaults
from sharpserve.engine.structured_output.grammar import GrammarCompiler
from sharpserve.errors import InvalidRequestError


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: PreTrainedTokenizerBase
    info: ModelInfo
    max_model_len: int
    eos_token_ids: frozenset[int]
    default_method: str
    settings: MethodSettings  # They override a method's defaults, and a request overrides them.
    # Only the API applies these.
    sampling_defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    max_new_tokens: int | None = None
    seed_generator: random.Random | None = None

    @property
    def vocab_size(self) -> int:
        return self.info.vocab_size

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.info.num_layers, self.info.profile_tensors)

    @cached_property
    def grounding_detector(self) -> GroundingDetector:
        return GroundingDetector(self.info.num_layers, self.info.profile_tensors)

    @cached_property
    def grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self.vocab_size, self.eos_token_ids)

    @property
    def method_names(self) -> list[str]:
        """The methods that this model supports."""
        return [name for name in METHODS if METHODS[name].get_unsupported_reason(self.info) is None]

    def resolve_method(self, decoding: str | Mapping[str, Any] | None) -> Method:
        """Builds a method from its name or from some of its settings."""
        fields = {"method": decoding} if isinstance(decoding, str) else decoding or {}
        overrides = {key: value for key, value in fields.items() if value is not None}
        name = overrides.get("method", self.default_method)
        if not isinstance(name, str) or name not in METHODS:
            raise InvalidRequestError(
                f"Unknown decoding method. The methods are: {', '.join(METHODS)}.", "decoding"
            )
        method_class = METHODS[name]
        if reason := method_class.get_unsupported_reason(self.info):
            raise InvalidRequestError(f"The {name} method can't be used: {reason}.", "decoding")
        try:
            settings = method_class.get_model_defaults(self.info) | self.settings.get(name, {}) | overrides
            return method_class.model_validate(settings, context=self.info)
        except ValidationError as error:
            details = error.errors()[0]
            param = ".".join(map(str, ["decoding", *details["loc"][:1]]))[:100]
            message = details["msg"].removeprefix("Value error, ")
            if details["type"] == "extra_forbidden":
                names = ", ".join(method_class.model_fields)
                message = f"{name} has no such setting. Its settings are: {names}"
            raise InvalidRequestError(f"{param}: {message}.", param) from None

    def apply_server_settings(self, sampling: SamplingParams) -> SamplingParams:
        """Applies `max_new_tokens`, and gives an unseeded request the next seed that `--seed` generates."""
        if self.max_new_tokens and (sampling.max_tokens is None or sampling.max_tokens > self.max_new_tokens):
            sampling = replace(sampling, max_tokens=self.max_new_tokens)
        if self.seed_generator and sampling.seed is None:
            sampling = replace(sampling, seed=self.seed_generator.getrandbits(63))
        return sampling

    def validate_request(self, request: EngineRequest) -> None:
        length, sampling = max(map(len, request.prompts)), request.sampling
        if not request.prompt:
            raise InvalidRequestError("The prompt has no tokens.", "prompt")
        if request.n < 1:
            raise InvalidRequestError("n must be at least 1.", "n")
        if length + (sampling.max_tokens != 0) > self.max_model_len:
            raise InvalidRequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, for the prompt and the "
                f"output together. The prompt has {length} tokens.",
                "prompt",
                "context_length_exceeded",
            )
        if request.method.requires_contrast_prompt and not request.contrast_prompt:
            message = (
                f"The {request.method.method} method needs some tokens in the prompt besides its context."
            )
            raise InvalidRequestError(message, "decoding")
        if request.grounding and not self.grounding_detector.is_fitted:
            raise InvalidRequestError(
                "This model has no grounding detector. Run `sharpserve calibrate MODEL`, which fits one on "
                "public data, and restart the server. To fit on your own labelled answers, run "
                "`sharpserve calibrate MODEL --grounding-data FILE`.",
                "grounding",
            )
        for prompt in request.prompts:
            self._validate_token_ids(prompt, "prompt")
        self._validate_token_ids(sampling.logit_bias.keys(), "logit_bias")
        self._validate_token_ids(sampling.stop_token_ids, "stop_token_ids")
        if request.target_token_id is not None:
            self._validate_token_ids([request.target_token_id], "token")
        length, param = len(request.prompt), "decoding.prompt_length"
        if (request.prompt_length or 0) > length:
            raise InvalidRequestError(f"{param}: must be at most the prompt's length, {length}.", param)
        if request.logprob_start_len is not None and not 1 <= request.logprob_start_len <= length:
            raise InvalidRequestError(f"logprob_start_len must be from 1 to {length}.", "prompt")

    def _validate_token_ids(self, token_ids: Collection[int], param: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self.vocab_size:
            raise InvalidRequestError(f"Token ids in {param} must be from 0 to {self.vocab_size - 1}.", param)
