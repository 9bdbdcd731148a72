"""Generates a thinking model's reasoning separately from its answer, so that only the answer is scored."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sharpserve.decoding.base import Method
from sharpserve.engine.core import Engine
from sharpserve.engine.request import SamplingParams
from sharpserve.engine.text.reasoning_formats import ReasoningFormat, find_open_format, find_starting_format
from sharpserve.evaluation.inference.batches import build_request, run_requests
from sharpserve.evaluation.tasks.templates import Prompt

_PROBE = SamplingParams(max_tokens=12, temperature=0, skip_special_tokens=False)  # Enough for any `start`.


class Reasoning(NamedTuple):
    tokens: list[int]  # Up to where the answer starts. Empty if the model answers directly.
    is_truncated: bool = False
    seconds: float = 0.0


def detect_formats(engine: Engine, prompts: Sequence[Prompt], method: Method) -> list[ReasoningFormat | None]:
    """For each prompt, the format of the reasoning that the template opens or that the model starts."""
    tokenizer = engine.model.tokenizer
    outputs = run_requests(engine, [build_request(prompt, method, _PROBE) for prompt in prompts])
    return [
        find_open_format(str(tokenizer.decode(prompt.tokens))) or find_starting_format(output.text)
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


def generate_reasoning(
    engine: Engine, prompts: Sequence[Prompt], method: Method, sampling: SamplingParams, max_tokens: int
) -> list[Reasoning]:
    """`sampling` is the answer's. Reasoning that reaches `max_tokens` or the context limit is closed."""
    tokenizer = engine.model.tokenizer

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    formats, requests = {}, []
    for index, format_ in enumerate(detect_formats(engine, prompts, method)):
        if format_:
            formats[index] = format_
            reserved_tokens = len(encode(format_.forced_end + format_.separator)) + (sampling.max_tokens or 0)
            capacity = engine.model.max_model_len - len(prompts[index].tokens) - reserved_tokens
            limit = max(0, min(max_tokens, capacity))
            params = replace(sampling, max_tokens=limit, stop=(format_.end,), skip_special_tokens=False)
            requests.append(build_request(prompts[index], method, params))

    reasonings = [Reasoning([])] * len(prompts)
    for (index, format_), output in zip(formats.items(), run_requests(engine, requests), strict=True):
        _, end, after_end = str(tokenizer.decode(output.token_ids)).partition(format_.end)
        closing = format_.separator.removeprefix(after_end) if end else format_.forced_end + format_.separator
        reasonings[index] = Reasoning(output.token_ids + encode(closing), is_truncated=not end)
    return reasonings
