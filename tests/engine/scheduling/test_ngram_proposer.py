import pytest

from sharpserve.engine.scheduling.ngram_proposer import NgramProposer
from tests.support.engines import (
    build_random_prompt,
    restart_engine,
    run_request,
    run_until_idle,
    submit_request,
)


@pytest.mark.parametrize(
    ("tokens", "max_count", "expected"),
    [
        ([1], 7, []),
        ([1, 2, 3], 7, []),
        ([1, 2, 1], 7, [2]),
        ([1, 2, 3, 4, 5, 9, 2, 8, 1, 2], 7, [3, 4, 5]),
        ([0xD800, 150_000] * 5, 3, [0xD800, 150_000, 0xD800]),
    ],
)
def test_draft_tokens_follow_the_longest_match(tokens, max_count, expected):
    assert NgramProposer(tokens).propose(max_count) == expected


@pytest.mark.slow
@pytest.mark.parametrize("method", ["plain", "activation", "ndad"])
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.7, "seed": 3, "frequency_penalty": 0.02}], ids=str
)
def test_speculation_saves_steps_and_changes_no_output(engine, method, sampling):
    def run_two_turns(speculative_rows):
        new_engine, prompt = (
            restart_engine(engine, speculative_rows=speculative_rows),
            build_random_prompt(20),
        )
        bias = dict.fromkeys(
            (5, 6), 20
        )  # With two likely tokens, many drafts are accepted, and many rejected.
        output = submit_request(
            new_engine, prompt, method, max_tokens=70, logprobs=0, logit_bias=bias, **sampling
        )
        step_count = run_until_idle(new_engine)
        next_turn = run_request(new_engine, [*prompt, *output.token_ids, 9], method, logprobs=0, max_tokens=1)
        tokens = output.tokens + next_turn.tokens
        return step_count, [token.id for token in tokens], [token.logprobs.logprob for token in tokens]

    baseline_step_count, expected_ids, expected_logprobs = run_two_turns(0)
    step_count, token_ids, logprobs = run_two_turns(8)
    assert step_count < baseline_step_count == 70
    assert token_ids == expected_ids
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)
