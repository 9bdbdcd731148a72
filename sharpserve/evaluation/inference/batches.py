"""Turns a batch of prompts into engine requests, under one method or a group of methods."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from sharpserve.cache.prefix import count_common_prefix
from sharpserve.decoding.base import Method
from sharpserve.engine.core import Engine
from sharpserve.engine.offline import RequestOutput, generate, generate_as_completed
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.inference.method_groups import (
    ContinuationTrie,
    GreedyMethodGroup,
    MethodGrouper,
    Prefix,
    ScoringMethodGroup,
)
from sharpserve.evaluation.inference.methods import EntropyOnly
from sharpserve.evaluation.tasks.question import ModelResponse
from sharpserve.evaluation.tasks.templates import Prompt

BatchResponses = list[dict[Method, ModelResponse]]  # One mapping per prompt.

_PREFILL_ONLY = SamplingParams(max_tokens=0, temperature=0)
# Without `logprobs`, a method would only have to compute the last row's argmax.
_SCORING = replace(_PREFILL_ONLY, logprobs=0)


def build_request(
    prompt: Prompt, method: Method, sampling: SamplingParams, continuation: Sequence[int] = ()
) -> EngineRequest:
    """`method` treats the prompt's reasoning as output, as it does when one request generates both."""
    contrast_prompt = prompt.without_context if method.requires_contrast_prompt else None
    return EngineRequest(
        prompt=[*prompt.tokens, *continuation],
        contrast_prompt=contrast_prompt and [*contrast_prompt, *continuation],
        prompt_length=len(prompt.tokens) - prompt.reasoning_length if prompt.reasoning_length else None,
        method=method,
        sampling=sampling,
    )


def check_output(output: RequestOutput) -> RequestOutput:
    if output.finished.reason == "error":
        raise EvaluationError("Decoding failed: the log above has the cause. Earlier responses are cached.")
    return output


def run_requests(engine: Engine, requests: list[EngineRequest]) -> list[RequestOutput]:
    return list(map(check_output, generate(engine, requests)))


def prefill(engine: Engine, prompts: Sequence[Prompt], method: Method) -> float:
    """Only fills the caches. Returns the seconds spent on entropy vectors."""
    outputs = run_requests(engine, [build_request(prompt, method, _PREFILL_ONLY) for prompt in prompts])
    return sum(output.finished.stats.entropy_seconds for output in outputs)


def get_common_prefix(prompts: Sequence[Prompt]) -> list[int]:
    tokens = [prompt.tokens for prompt in prompts]
    return tokens[0][: count_common_prefix(min(tokens), max(tokens))]


def prefill_common_prefix(engine: Engine, prompts: Sequence[Prompt], methods: list[Method]) -> None:
    """The caches keep only full pages and the ends of prompts, so the prefix is submitted as a prompt."""
    if prefix := get_common_prefix(prompts):
        method = _combine_methods(methods, MethodGrouper(methods, engine.model.info))
        prefill(engine, [Prompt(prefix, prefix)], method)


def generate_responses(
    engine: Engine, prompts: Sequence[Prompt], methods: list[Method], sampling: SamplingParams
) -> BatchResponses:
    """Methods that diverge from a group form another, so a prompt takes one request per distinct output."""
    grouper = MethodGrouper(methods, engine.model.info)
    responses: BatchResponses = [{} for _ in prompts]
    queue: deque[EngineRequest] = deque()
    prompt_indices: dict[EngineRequest, int] = {}

    def enqueue_remaining_methods(index: int) -> None:
        if remaining := [method for method in methods if method not in responses[index]]:
            queue.append(build_request(prompts[index], _combine_methods(remaining, grouper), sampling))
            prompt_indices[queue[-1]] = index

    for index in range(len(prompts)):
        enqueue_remaining_methods(index)
    for output in map(check_output, generate_as_completed(engine, queue)):
        index, method = prompt_indices.pop(output.request), output.request.method
        response = ModelResponse(output.text.strip(), num_tokens=output.finished.stats.completion_tokens)
        finished_methods = method.active_methods if isinstance(method, GreedyMethodGroup) else [method]
        responses[index] |= dict.fromkeys(finished_methods, response)
        enqueue_remaining_methods(index)
    return responses


def score_choices(
    engine: Engine, prompts: Sequence[Prompt], methods: list[Method], *, is_length_normalized: bool
) -> BatchResponses:
    """Each unbranched path of choices is a request. It runs after its parent, whose KV is then cached."""
    grouper = MethodGrouper(methods, engine.model.info)
    methods = list(grouper.requirements)  # Without duplicates.
    tries = [ContinuationTrie(prompt.choices) for prompt in prompts]

    def build_scoring_request(index: int, path: list[Prefix]) -> EngineRequest:
        group = ScoringMethodGroup(
            methods=methods, grouper=grouper, trie=tries[index], unscored_prefixes=list(path)
        )
        request = build_request(prompts[index], group, _SCORING, path[-1])
        length = len(prompts[index].tokens)
        return replace(request, prompt_length=length, logprob_start_len=length + len(path[0]))

    def build_response(trie: ContinuationTrie, method_index: int) -> ModelResponse:
        # Entropies aren't log-probabilities, and their sum would only count the tokens.
        uses_mean = is_length_normalized or isinstance(methods[method_index], EntropyOnly)
        reduce = statistics.fmean if uses_mean else math.fsum
        return ModelResponse(scores=[reduce(logprobs) for logprobs in trie.get_logprobs(method_index)])

    level = [(index, path) for index, trie in enumerate(tries) for path in trie.get_unbranched_paths()]
    while level:
        run_requests(engine, [build_scoring_request(index, path) for index, path in level])
        level = [
            (index, child) for index, path in level for child in tries[index].get_unbranched_paths(path[-1])
        ]
    return [{method: build_response(trie, index) for index, method in enumerate(methods)} for trie in tries]


def _combine_methods(methods: list[Method], grouper: MethodGrouper) -> Method:
    """A single method isn't wrapped, so that the engine can batch its rows."""
    return GreedyMethodGroup(methods=methods, grouper=grouper) if methods[1:] else methods[0]
