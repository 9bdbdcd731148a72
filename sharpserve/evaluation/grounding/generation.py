"""Generates a model's greedy responses to conversations, and stores them in the response cache."""

from collections.abc import Sequence

from sharpserve.engine.core import Engine
from sharpserve.engine.offline import generate_as_completed
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.evaluation.grounding.conversations import Conversation, ConversationEncoder
from sharpserve.evaluation.inference.batches import check_output
from sharpserve.evaluation.inference.progress import show_progress
from sharpserve.evaluation.inference.reasoning import detect_formats
from sharpserve.evaluation.inference.response_cache import ResponseCache, compute_digest
from sharpserve.evaluation.tasks.templates import Prompt

_MAX_IN_FLIGHT = 64


class ResponseGenerator:
    def __init__(self, engine: Engine, setup_key: str, cache: ResponseCache) -> None:
        self._engine, self._setup_key, self._cache = engine, setup_key, cache
        self._encoder = ConversationEncoder(engine.model)
        self._plain = engine.model.resolve_method("plain")
        probe = self._encoder.encode_prompt(Conversation([{"role": "user", "content": "Why?"}], []))
        [self._reasoning_format] = detect_formats(engine, [Prompt(probe, probe)], self._plain)

    def generate_texts(self, conversations: Sequence[Conversation], max_tokens: int, title: str) -> list[str]:
        """A thinking model answers without reasoning. The text is empty if the prompt is too long."""
        sampling, keys = SamplingParams(max_tokens=max_tokens, temperature=0), []
        missing: dict[str, EngineRequest] = {}
        for conversation in conversations:
            prompt = self._encoder.encode_prompt(conversation, self._reasoning_format)
            keys.append(key := compute_digest("grounding response", self._setup_key, prompt, max_tokens))
            if key not in self._cache and len(prompt) + max_tokens <= self._engine.model.max_model_len:
                missing[key] = EngineRequest(prompt=prompt, method=self._plain, sampling=sampling)
        if keys_by_request := {request: key for key, request in missing.items()}:
            with show_progress(title, len(missing)) as advance:
                for output in generate_as_completed(self._engine, keys_by_request, _MAX_IN_FLIGHT):
                    text = check_output(output).text.strip()
                    self._cache.add_entries({keys_by_request[output.request]: text})
                    advance(1)
        return [self._cache[key] if key in self._cache else "" for key in keys]  # noqa: SIM401
