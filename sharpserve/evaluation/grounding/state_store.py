"""Teacher-forces labelled answers, and stores their hidden states in the response cache."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharpserve.confidence.grounding.features import NUM_PROBES
from sharpserve.engine.core import Engine
from sharpserve.engine.offline import generate_as_completed
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.evaluation.grounding.conversations import Conversation, ConversationEncoder
from sharpserve.evaluation.grounding.examples import GroundingExample
from sharpserve.evaluation.inference.batches import check_output
from sharpserve.evaluation.inference.progress import show_progress
from sharpserve.evaluation.inference.response_cache import ResponseCache, compute_digest

_MAX_IN_FLIGHT = 8  # Enough to fill each step. It bounds the memory, and the work that an interruption loses.
_PREFILL_ONLY = SamplingParams(max_tokens=0, temperature=0)


class EncodedExample(NamedTuple):
    example: GroundingExample
    prompt_ids: list[int]
    response_ids: list[int]
    offsets: list[tuple[int, int]]  # Each response token's character range.


class HiddenStateStore:
    """No entry depends on the labels or on the fitted detector, so a new fit needs no forward pass."""

    def __init__(self, engine: Engine, setup_key: str, cache: ResponseCache) -> None:
        self._engine, self._setup_key, self._cache = engine, setup_key, cache
        self._encoder = ConversationEncoder(engine.model)

    def encode_examples(self, examples: Iterable[GroundingExample]) -> list[EncodedExample]:
        """Omits those that exceed `max_model_len`."""
        max_length = self._engine.model.max_model_len
        encoded = map(self._encode_example, examples)
        return [item for item in encoded if len(item.prompt_ids) + len(item.response_ids) <= max_length]

    def compute_missing_states(self, examples: Iterable[EncodedExample], title: str) -> None:
        missing = {key: item for item in examples if (key := self._compute_key(item)) not in self._cache}
        if not missing:
            return
        keys = {self._build_request(item): key for key, item in missing.items()}
        with show_progress(title, len(keys)) as advance:
            for output in generate_as_completed(self._engine, keys, _MAX_IN_FLIGHT):
                result = check_output(output).prompt_logprobs
                assert result is not None
                assert result.hidden_states is not None
                self._cache.add_entries({keys[output.request]: result.hidden_states.astype("<f2").tobytes()})
                advance(1)

    def load_states(self, item: EncodedExample) -> NDArray[np.float32]:
        """[response tokens, NUM_PROBES, hidden_size]."""
        values = np.frombuffer(self._cache[self._compute_key(item)], "<f2")
        return values.astype(np.float32).reshape(len(item.response_ids), NUM_PROBES, -1)

    def _compute_key(self, item: EncodedExample) -> str:
        layers = self._engine.model.grounding_detector.layers
        return compute_digest("grounding", self._setup_key, layers, item.prompt_ids, item.response_ids)

    def _build_request(self, item: EncodedExample) -> EngineRequest:
        return EngineRequest(
            prompt=item.prompt_ids + item.response_ids,
            method=self._engine.model.resolve_method("plain"),
            sampling=_PREFILL_ONLY,
            prompt_length=len(item.prompt_ids),
            logprob_start_len=len(item.prompt_ids),
            return_hidden_states=True,
        )

    def _encode_example(self, example: GroundingExample) -> EncodedExample:
        response = self._engine.model.tokenizer(
            example.response,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        prompt_ids = self._encoder.encode_prompt(Conversation(example.turns, example.documents))
        return EncodedExample(example, prompt_ids, response["input_ids"], response["offset_mapping"])
