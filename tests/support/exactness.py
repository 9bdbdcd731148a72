"""Compares the engine's outputs with the reference implementation."""

from functools import cache

import pytest

from sharpserve.decoding import registry
from tests.support.engines import remove_context
from tests.support.reference import ReferenceModel

TOLERANCE = 1e-3
# On random weights a context changes so little that the adaptive alpha would be almost 0.
METHODS = [
    {"method": name} | ({"alpha": 0.5} if name == "context" else {})
    for name in registry.METHODS
    if name not in ("rerank", "grounded")  # They select among `plain` outputs, and have their own tests.
]


def build_reference_settings(settings, tokens):
    if settings["method"] != "context":
        return settings
    # The contrast prompt can't predict a token of the context, so those get the unmodified distribution.
    return settings | {"contrast_tokens": tuple(remove_context(tokens) if len(tokens) >= 12 else tokens)}


class ReferenceChecker:
    def __init__(self, engine):
        self.reference = ReferenceModel(engine.model.name, engine.model.info.profile_tensors)
        self._compute_logprobs = cache(self.reference.compute_logprobs)

    def compute_expected_logprobs(self, tokens, prompt_length, settings):
        settings = tuple(build_reference_settings(settings, tokens).items())
        return self._compute_logprobs(tuple(tokens), prompt_length, settings)

    def check_output(self, output, settings):
        prompt, sampling, token_ids = output.request.prompt, output.request.sampling, output.token_ids
        assert len(token_ids) == sampling.max_tokens
        for index, token in enumerate(output.tokens):
            expected = self.compute_expected_logprobs(prompt + token_ids[:index], len(prompt), settings)
            if sampling.temperature == 0:
                assert token.id == expected.argmax()
            if sampling.logprobs is not None:
                assert_logprobs_close(token.id, token.logprobs, expected)


def assert_logprobs_close(token, logprobs, expected):
    expected = expected.clamp(min=-9999)
    assert logprobs.logprob == pytest.approx(expected[token].item(), abs=TOLERANCE)
    tokens, values = zip(*logprobs.top, strict=True)
    assert values == pytest.approx(expected[list(tokens)].tolist(), abs=TOLERANCE)
    assert values == pytest.approx(expected.topk(len(values)).values.tolist(), abs=TOLERANCE)
