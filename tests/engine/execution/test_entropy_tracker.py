"""The work that the entropy cache saves. test_exactness.py checks the vectors."""

import pytest
from torch.profiler import profile

from tests.support.engines import (
    add_random_head_scores,
    build_random_prompt,
    restart_engine,
    run_request,
    run_until_idle,
    submit_request,
)


def test_a_repeated_prompt_recomputes_nothing(engine):
    first, second = (run_request(engine, build_random_prompt(100), "activation") for _ in range(2))
    assert (first.stats.entropy_cache_hit, first.stats.entropy_positions) == (False, 100)
    assert (second.stats.entropy_cache_hit, second.stats.entropy_positions) == (True, 0)


@pytest.mark.parametrize(
    ("overrides", "is_hit"), [({"alpha": 1.0}, True), ({"layer": 1}, False), ({"lens": "raw"}, False)]
)
def test_the_key_covers_the_settings_that_change_the_vector(engine, overrides, is_hit):
    run_request(engine, build_random_prompt(100), {"method": "activation", "layer": 2})
    output = run_request(engine, build_random_prompt(100), {"method": "activation", "layer": 2} | overrides)
    assert output.stats.entropy_cache_hit == is_hit


@pytest.mark.parametrize(("runs_idle_tasks", "projected_count"), [(False, 39 + 11), (True, 11)])
def test_the_next_turn_projects_only_unaccumulated_positions(engine, runs_idle_tasks, projected_count):
    first = run_request(engine, build_random_prompt(200), "activation", max_tokens=40)
    while runs_idle_tasks and engine.run_idle_task():
        pass
    prompt = first.request.prompt + first.token_ids + build_random_prompt(10, seed=1)
    second = run_request(engine, prompt, "activation", logprobs=0)
    assert (second.stats.cached_tokens, second.stats.entropy_positions) == (239, projected_count)

    cold = run_request(restart_engine(engine), prompt, "activation", logprobs=0)
    expected = [token.logprobs.logprob for token in cold.tokens]
    assert [token.logprobs.logprob for token in second.tokens] == pytest.approx(expected, abs=1e-4)


def test_prompts_that_share_a_prefix_reuse_its_sums_from_the_third_on(engine):
    outputs = [
        run_request(engine, build_random_prompt(70) + build_random_prompt(50, seed), "activation")
        for seed in (1, 2, 3)
    ]
    assert [output.stats.entropy_positions for output in outputs] == [120, 120, 120 - 64]


@pytest.mark.parametrize("method", ["plain", "activation", "ndad"])
@pytest.mark.parametrize("system_length", [9, 32, 45])
def test_a_burst_of_chats_computes_the_system_message_once(engine, method, system_length):
    [eos] = engine.model.eos_token_ids
    system_message = [*build_random_prompt(system_length - 1), eos]
    prompts = [[*system_message, *build_random_prompt(12, seed), eos, 5] for seed in (1, 2, 3)]
    engine = add_random_head_scores(engine)
    outputs = [submit_request(engine, prompt, method, logprobs=0) for prompt in prompts]
    run_until_idle(engine)
    assert [output.stats.cached_tokens for output in outputs] == [0, system_length, system_length]

    cold = run_request(restart_engine(engine), prompts[-1], method, logprobs=0)
    expected = [token.logprobs.logprob for token in cold.tokens]
    assert [token.logprobs.logprob for token in outputs[-1].tokens] == pytest.approx(expected, abs=1e-4)


def test_a_system_message_that_is_in_use_is_not_evicted(engine):
    engine, [eos] = restart_engine(engine, page_count=16), engine.model.eos_token_ids
    prompts = [[5, 6, eos, *build_random_prompt(12, seed), eos, 5] for seed in range(20)]
    assert [run_request(engine, prompt).stats.cached_tokens for prompt in prompts] == [0] + [3] * 19


def test_a_burst_does_not_wait_for_sums_that_cannot_be_cached(engine):
    engine, [eos] = restart_engine(engine, entropy_cache_bytes=0), engine.model.eos_token_ids
    for seed in range(8):
        submit_request(engine, [5, 6, eos, *build_random_prompt(12, seed), eos], "activation", max_tokens=1)
    assert run_until_idle(engine) <= 3


def test_cached_tokens_do_not_reveal_the_start_of_another_message(engine):
    [eos] = engine.model.eos_token_ids
    secret = build_random_prompt(12)
    run_request(engine, [5, 6, eos, *secret, eos, 5], "activation")
    output = run_request(engine, [5, 6, eos, *secret[:6], 7, eos, 5], "activation")
    assert output.stats.cached_tokens == 3


def test_choices_wait_for_a_prefill_of_several_chunks(engine):
    engine = restart_engine(engine, max_num_batched_tokens=70)
    outputs = [submit_request(engine, build_random_prompt(200), "activation") for _ in range(4)]
    run_until_idle(engine)
    assert sorted(output.stats.cached_tokens for output in outputs) == [0, 199, 199, 199]


def test_a_burst_recomputes_a_shared_prefix_only_once(engine):
    engine = restart_engine(engine, max_num_batched_tokens=70)
    prompts = [build_random_prompt(130) + build_random_prompt(40, seed) for seed in range(1, 6)]
    outputs = [submit_request(engine, prompt, "activation") for prompt in prompts]
    run_until_idle(engine)
    assert sorted(output.stats.cached_tokens for output in outputs) == [0, 0, 128, 128, 128]


@pytest.mark.slow
def test_no_positions_by_vocabulary_matrix_is_built(engine_for):
    engine, length = engine_for("llama"), 500
    with profile(profile_memory=True) as profiler:
        run_request(engine, build_random_prompt(length), "activation", max_tokens=1)
    max_bytes = max(event.self_cpu_memory_usage for event in profiler.events())
    assert 0 < max_bytes < length * engine.model.vocab_size * 4 / 5
