"""Compares a sampling function with the distribution of transformers' warpers."""

import torch
from transformers import generation

from sharpserve.decoding.methods.plain import Plain
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.sampling.sampler import Sampler
from sharpserve.engine.sampling.state import SamplingState, SamplingTables

WARPERS = {
    "temperature": generation.TemperatureLogitsWarper,
    "top_k": generation.TopKLogitsWarper,
    "top_p": generation.TopPLogitsWarper,
    "min_p": generation.MinPLogitsWarper,
}
SAMPLING_CASES = [
    {"temperature": 1.0},
    {"temperature": 0.5, "top_k": 4},
    {"top_p": 0.6},
    {"top_p": 0.01},
    {"min_p": 0.2},
    {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
]


def sample_rows(sample_tokens, logits, params_by_row):
    tables = SamplingTables(logits.device)
    states = [
        SamplingState(
            EngineRequest(prompt=[1], method=Plain(), sampling=SamplingParams(seed=row, **params)),
            tables,
            frozenset(),
        )
        for row, params in enumerate(params_by_row)
    ]
    return Sampler(tables, sample_tokens).sample(logits, logits, states, {})


def assert_matches_transformers(sample_tokens, logits, params, sample_count):
    expected = logits[None].cpu()
    for name, value in params.items():
        expected = WARPERS[name](value)(None, expected)
    expected = expected[0].softmax(0)
    tokens = sample_rows(sample_tokens, logits.repeat(sample_count, 1), [params] * sample_count).tokens
    observed = tokens.cpu().bincount(minlength=len(logits)) / sample_count
    assert not observed[expected == 0].any()
    assert ((observed - expected).abs() <= 4 * (expected / sample_count).sqrt() + 2 / sample_count).all()


def assert_nan_row_is_isolated(sample_tokens, device, params):
    logits = torch.stack([torch.full((300,), torch.nan), torch.eye(300)[7] * 99]).to(device)
    output = sample_rows(sample_tokens, logits, [params | {"logprobs": 2}, params])
    nan_row_token, token = output.tokens.tolist()
    assert (0 <= nan_row_token < 300, token) == (True, 7)
    assert output.max_logits.isfinite().tolist() == [False, True]
