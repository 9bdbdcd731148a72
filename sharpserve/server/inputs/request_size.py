"""Limits the memory that one request's choices can take, before the engine starts on any of them."""

from dataclasses import replace

from sharpserve.engine.request import EngineRequest
from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits


def check_input_size(requests: list[EngineRequest], candidate_count: int, schema_bytes: int) -> None:
    """The engine copies a request for each of the `candidate_count` candidates of each of its `n` choices."""
    advice = "Lower n or the method's number of candidates" if candidate_count > 1 else "Lower n"
    sequence_count = candidate_count * sum(request.n for request in requests)
    if sequence_count > limits.MAX_CHOICES:
        message = (
            f"Prompts times n times {candidate_count} candidates come to {sequence_count} sequences, and "
            f"the limit is {limits.MAX_CHOICES}. {advice}, or send fewer prompts."
        )
        raise InvalidRequestError(message, "n", "request_too_large")
    size = candidate_count * sum(
        request.n * (sum(map(len, request.prompts)) + len(request.sampling.logit_bias) + schema_bytes)
        for request in requests
    )
    if size > limits.MAX_INPUT_SIZE:
        message = (
            f"Over all sequences, the prompt tokens, logit_bias entries and schema bytes come to {size}, and "
            f"the limit is {limits.MAX_INPUT_SIZE}. {advice}, or send fewer prompts."
        )
        raise InvalidRequestError(message, "n", "request_too_large")


def limit_response_size(
    requests: list[EngineRequest], candidate_count: int, max_model_len: int, *, echo: bool
) -> list[EngineRequest]:
    """Rejects a response that can exceed `MAX_RESPONSE_ENTRIES`. An absent `max_tokens` is set to fit."""
    sampling, choice_count = requests[0].sampling, requests[0].n
    # Each further candidate holds its own list of the output's tokens.
    entries_per_token = choice_count * (count_entries_per_token(requests[0]) + candidate_count - 1)
    token_budget = limits.MAX_RESPONSE_ENTRIES // entries_per_token
    echoed_tokens = sum(len(request.prompt) for request in requests) if echo else 0
    capacities = [max_model_len - max(map(len, request.prompts)) for request in requests]
    max_tokens = sampling.max_tokens
    if max_tokens is None:
        max_tokens = max((token_budget - echoed_tokens) // len(requests), sampling.min_tokens, 1)
    token_count = echoed_tokens + sum(min(max_tokens, capacity) for capacity in capacities)
    if token_count > token_budget:
        message = (
            f"The response could have {token_count * entries_per_token} token entries, and the limit is "
            f"{limits.MAX_RESPONSE_ENTRIES}. Lower n, max_tokens or the number of logprobs, or shorten or "
            "split what is echoed."
        )
        raise InvalidRequestError(message, "n" if choice_count > 1 else "max_tokens", "response_too_large")
    if sampling.max_tokens is not None or max_tokens >= max(capacities):
        return requests
    return [
        replace(request, sampling=replace(request.sampling, max_tokens=max_tokens)) for request in requests
    ]


def count_entries_per_token(request: EngineRequest) -> int:
    """The token itself, its top logprobs, its entry in `confidence`, and its part of a span."""
    return 1 + (request.sampling.logprobs or 0) + request.confidence + request.grounding
