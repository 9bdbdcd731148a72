"""Speculative decoding with a draft model: exact outputs, correct draft KV, and bounded cost."""

import random

import pytest

from sharpserve.engine.speculation import speculator
from sharpserve.engine.structured_output.grammar import GrammarCompiler
from tests.support.engines import (
    FixedRerank,
    add_random_detector,
    add_random_grounding_detector,
    add_random_steering,
    build_random_prompt,
    restart_engine,
    run_request,
    run_steps,
    run_until_idle,
    submit_request,
)
from tests.support.exactness import METHODS
from tests.support.speculation import SimulatedClock, build_speculative_engine

SAMPLED = {"temperature": 0.8, "seed": 3}


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(speculator, "perf_counter", clock := SimulatedClock())
    return clock


@pytest.fixture
def target(engine_for):
    return engine_for("qwen3")


@pytest.fixture
def perfect_draft(engine_for):
    """A second instance of the target's weights."""
    return engine_for("qwen3", kv_cache_tokens=4096)


@pytest.fixture
def wrong_draft(engine_for):
    return engine_for("qwen2")


@pytest.mark.parametrize(
    "sampling", [{}, SAMPLED, SAMPLED | {"top_p": 0.7}, SAMPLED | {"top_k": 5, "min_p": 0.1}], ids=str
)
def test_a_draft_model_with_the_same_weights_predicts_the_sampled_tokens(
    target, perfect_draft, clock, sampling
):
    prompt = build_random_prompt(10)
    expected = run_request(restart_engine(target, speculative_rows=0), prompt, max_tokens=60, **sampling)
    output = run_request(
        build_speculative_engine(target, perfect_draft, clock), prompt, max_tokens=60, **sampling
    )
    assert output.token_ids == expected.token_ids
    assert output.stats.accepted_draft_tokens >= max(30, 0.85 * output.stats.draft_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{}, SAMPLED | {"top_p": 0.9, "frequency_penalty": 0.3}], ids=str)
def test_outputs_and_scores_are_unchanged_under_every_method(target, perfect_draft, clock, sampling):
    target = add_random_grounding_detector(add_random_detector(add_random_steering(target)))
    options = {
        "request": {"confidence": True, "grounding": True},
        "max_tokens": 20,
        "logprobs": 0,
        **sampling,
    }

    def run_methods(engine):
        return [run_request(engine, build_random_prompt(25), method, **options) for method in METHODS]

    def get_scores(output):
        projections = [value for token in output.tokens[1:] for value in token.previous_projection]
        return [
            output.finished.confidence.score,
            *projections,
            *(item.logprobs.logprob for item in output.tokens),
        ]

    expected_outputs = run_methods(restart_engine(target, speculative_rows=0))
    outputs = run_methods(build_speculative_engine(target, perfect_draft, clock))
    for output, expected in zip(outputs, expected_outputs, strict=True):
        assert output.stats.draft_tokens > 0
        assert output.token_ids == expected.token_ids
        assert get_scores(output) == pytest.approx(get_scores(expected), abs=1e-3)


@pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=str)
def test_a_grammar_gives_the_same_output(target, perfect_draft, clock, sampling):
    model = target.model
    compiler = GrammarCompiler(model.tokenizer, model.info.vocab_size, model.eos_token_ids)

    def run_with_grammar(engine):
        fields = {"grammar": compiler.compile("start: /([ -~]{5};){8}/")}
        return run_request(engine, build_random_prompt(10), request=fields, max_tokens=60, **sampling)

    expected = run_with_grammar(restart_engine(target, speculative_rows=0))
    output = run_with_grammar(build_speculative_engine(target, perfect_draft, clock))
    assert (output.token_ids, output.finished.reason) == (expected.token_ids, "stop")
    assert 0 < output.stats.accepted_draft_tokens < output.stats.draft_tokens


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_draft_kv_is_correct_under_prefix_hits_preemptions_forks_and_aborts(
    target, perfect_draft, clock, seed
):
    generator, target = random.Random(seed), add_random_detector(target)
    engine = build_speculative_engine(
        target, perfect_draft, clock, page_count=14, draft_pages=(6, 12, 30)[seed]
    )
    texts, requests = [build_random_prompt(100, seed)], []
    for _ in range(120):
        event = generator.random()
        if event < 0.13:
            fields = {"cache_salt": generator.choice(["", "tenant"])}
            fields |= generator.choice([{}, {}, {"n": 2}, {"method": FixedRerank(fork_index=2)}])
            options = {
                "prompt": generator.choice(texts)[: generator.choice([1, 32, 33, 64, 100])],
                "method": generator.choice(["plain", "activation", "ndad"]),
                "request": fields,
                "max_tokens": generator.randint(1, 45),
                **generator.choice([{}, SAMPLED]),
            }
            requests.append((submit_request(engine, **options), options))
        elif requests and event < 0.16:
            engine.abort_request(generator.choice(requests)[0].request)
        elif requests and event < 0.2:
            previous_turn, _ = generator.choice(requests)
            texts.append(previous_turn.request.prompt + previous_turn.token_ids)
        elif engine.scheduler.running and event < 0.24:
            engine.scheduler.preempt(generator.choice(engine.scheduler.running))
        else:
            run_steps(engine, 1)
    run_until_idle(engine)
    engine.step()

    draft_model = engine.speculator.draft_model
    assert len(draft_model.backend.row_counts) > 20
    assert draft_model.page_pool.num_available_pages == draft_model.page_pool.size
    assert engine.page_pool.num_available_pages == engine.page_pool.size
    baseline = restart_engine(target, speculative_rows=0)
    for output, options in requests:
        expected = run_request(baseline, **options)
        for index in range(output.request.n):
            token_ids, expected_ids = output.get_choice(index).token_ids, expected.get_choice(index).token_ids
            is_cancelled = output.events[-1].reason == "cancelled"
            assert token_ids == (expected_ids[: len(token_ids)] if is_cancelled else expected_ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_perfect", "costs", "batch_size", "prompt_length", "max_tokens", "max_ratio"),
    [
        pytest.param(True, {"draft_cost": 0.05}, 1, 40, 100, 0.4, id="good_draft"),
        pytest.param(True, {"draft_cost": 0.1}, 1, 200, 200, 0.75, id="prefill_in_several_chunks"),
        pytest.param(False, {"draft_cost": 0.05}, 1, 40, 200, 1.03, id="wrong_draft"),
        pytest.param(True, {"draft_cost": 1.5}, 1, 10, 200, 1.03, id="slow_draft"),
        pytest.param(True, {"draft_cost": 0.1, "free_rows": 1}, 4, 20, 150, 1.03, id="compute_bound"),
        pytest.param(True, {"draft_cost": 0.1}, 1, 400, 6, 1.03, id="long_prompt"),
        pytest.param(True, {"draft_cost": 0.1}, 16, 10, 10, 1, id="large_batch"),
    ],
)
def test_simulated_time_relative_to_no_speculation(
    target,
    perfect_draft,
    wrong_draft,
    clock,
    is_perfect,
    costs,
    batch_size,
    prompt_length,
    max_tokens,
    max_ratio,
):
    def simulate_seconds(draft, **settings):
        engine, start_time = build_speculative_engine(target, draft, clock, **costs, **settings), clock()
        for seed in range(batch_size):
            submit_request(engine, build_random_prompt(prompt_length, seed), max_tokens=max_tokens, **SAMPLED)
        run_until_idle(engine)
        return clock() - start_time

    seconds = simulate_seconds(perfect_draft if is_perfect else wrong_draft)
    assert seconds / simulate_seconds(None, speculative_rows=0) <= max_ratio + 1e-9


@pytest.mark.parametrize(("free_rows", "max_seconds"), [(8, 0.8 * 110), (1, 1.03 * 110)])
def test_ngram_drafts_follow_the_cost_of_a_row(target, clock, free_rows, max_seconds):
    """Without speculation, the 110 tokens take 110 seconds at one free row, and 101 at eight."""
    engine = build_speculative_engine(target, None, clock, free_rows=free_rows)
    bias = {5: 20, 6: 20}
    run_request(engine, build_random_prompt(10), max_tokens=100, logit_bias=bias, **SAMPLED)
    assert clock() < max_seconds


def test_drafts_continue_past_a_jump_in_cost_if_the_later_rows_repay_it(target, clock):
    engine = build_speculative_engine(target, None, clock)
    engine.loaded_model.backend.compute_cost = lambda row_count: 1 if row_count <= 4 else 1.5
    run_request(engine, build_random_prompt(10), max_tokens=250, logit_bias={7: 100})
    assert engine.loaded_model.backend.row_counts[-2] == 16


def test_ngram_matches_replace_a_draft_model_that_does_worse(target, wrong_draft, clock):
    engine = build_speculative_engine(target, wrong_draft, clock, draft_cost=0.05)
    output = run_request(engine, build_random_prompt(10), max_tokens=100, logit_bias={7: 100})
    assert output.stats.accepted_draft_tokens > 75
    assert len(engine.speculator.draft_model.backend.row_counts) < 10


def test_a_draft_model_that_runs_out_of_memory_fails_no_request(target, perfect_draft, clock):
    def raise_memory_error(*_):
        raise MemoryError

    engine = build_speculative_engine(target, perfect_draft, clock)
    engine.speculator.draft_model.backend.forward = raise_memory_error
    assert run_request(engine, build_random_prompt(10), max_tokens=10).finished.reason == "length"


def test_drafting_resumes_after_a_step_that_ran_out_of_memory(target, perfect_draft, clock):
    """The discarded step leaves a sequence without a new token, and the draft model with KV for all."""

    def raise_memory_error_once(*_):
        del backend.forward
        raise MemoryError

    prompt = build_random_prompt(10)
    expected = run_request(restart_engine(target, speculative_rows=0), prompt, max_tokens=40, **SAMPLED)
    engine = build_speculative_engine(target, perfect_draft, clock)
    run_request(engine, [5], max_tokens=8)  # A batch of one gets drafts once its cost is measured.
    output = submit_request(engine, prompt, max_tokens=40, **SAMPLED)
    largest_output = submit_request(engine, build_random_prompt(60, seed=1), max_tokens=40)
    run_steps(engine, 6)
    backend = engine.loaded_model.backend
    backend.forward = raise_memory_error_once
    run_until_idle(engine)
    assert largest_output.finished.reason == "error"
    assert output.token_ids == expected.token_ids
