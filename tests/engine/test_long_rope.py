"""LongRoPE serves the full context, and each position matches transformers on that sequence alone."""

import pytest
import torch

from sharpserve.engine.backends.cpu.kernels import are_kernels_available
from sharpserve.engine.offline import compute_loglikelihood
from sharpserve.engine.scheduling.sequence import Sequence
from tests.support.engines import (
    add_random_head_scores,
    build_random_prompt,
    restart_engine,
    run_request,
    run_until_idle,
    submit_request,
)
from tests.support.exactness import ReferenceChecker
from tests.support.hf_comparison import build_unprofiled_engine
from tests.support.tiny_models import SHORT_ROPE_LENGTH, save_long_rope_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["fused", "torch"])
def case(request, tmp_path_factory):
    """An engine and its checker."""
    directory = save_long_rope_model(tmp_path_factory.mktemp("phi"))
    engine = add_random_head_scores(build_unprofiled_engine(directory, kernels=request.param == "fused"))
    assert engine.loaded_model.backend.name == (request.param if are_kernels_available() else "torch")
    return engine, ReferenceChecker(engine)


@pytest.mark.parametrize(
    ("method", "overlap_scheduling"),
    [("plain", True), ("activation", False), ("ndad", True), ("context", False)],
)
def test_short_long_and_crossing_sequences_share_a_batch_and_a_prefix(case, method, overlap_scheduling):
    engine = restart_engine(case[0], max_num_batched_tokens=24, overlap_scheduling=overlap_scheduling)
    settings = {"method": method} | ({"alpha": 0.5} if method == "context" else {})
    lengths = [SHORT_ROPE_LENGTH + offset for offset in (-10, -2, 0, 1, 8)]
    outputs = [
        submit_request(engine, build_random_prompt(length), settings, max_tokens=4, logprobs=3)
        for length in lengths
    ]
    run_until_idle(engine)
    for output in outputs:
        case[1].check_output(output, settings)
    assert [output.stats.preemptions for output in outputs[:4]] == [0, 1, 1, 0]


def test_correct_draft_tokens_stop_at_the_short_length(case, monkeypatch):
    prompt = build_random_prompt(SHORT_ROPE_LENGTH - 4)
    tokens = prompt + run_request(restart_engine(case[0], speculative_rows=0), prompt, max_tokens=8).token_ids

    def propose_correct_tokens(sequence, max_count, min_ngram_size):
        return tokens[len(sequence.tokens) : -1] if sequence.is_decoding else []

    monkeypatch.setattr(Sequence, "propose_draft_tokens", propose_correct_tokens)
    output = run_request(restart_engine(case[0]), prompt, max_tokens=8, logprobs=3)
    case[1].check_output(output, {"method": "plain"})


def test_the_last_position_of_the_full_context_is_served_and_long_prefixes_are_cached(case):
    engine = restart_engine(case[0])
    assert engine.model.max_model_len == 512
    prompt = build_random_prompt(512)
    [actual] = compute_loglikelihood(
        engine, engine.model.resolve_method("plain"), [(prompt[:-1], prompt[-1:])]
    )
    expected = case[1].reference.model(torch.tensor([prompt])).logits[0, -2].log_softmax(0)[prompt[-1]]
    assert actual == pytest.approx(expected.item(), abs=1e-3)
    assert run_request(engine, prompt[:100]).stats.cached_tokens == 96
    assert run_request(engine, prompt[: SHORT_ROPE_LENGTH - 8]).stats.cached_tokens == 0
