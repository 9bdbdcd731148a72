from collections import deque
from unittest.mock import Mock

import pytest

from sharpserve.engine.offline import compute_loglikelihood, generate, generate_as_completed
from sharpserve.errors import InvalidRequestError
from tests.support.engines import build_random_prompt, build_request, run_request


def test_generate_returns_each_choice_in_input_order(engine):
    prompt = build_random_prompt(9)
    requests = [
        build_request(engine, prompt, max_tokens=9, request={"n": 2}),
        build_request(engine, prompt, max_tokens=0, request={"logprob_start_len": 4}),
        build_request(engine, prompt, max_tokens=2),
    ]
    expected = run_request(engine, prompt, max_tokens=9).token_ids
    outputs = generate(engine, requests)
    assert [output.token_ids for output in outputs] == [expected, expected, [], expected[:2]]
    assert len(outputs[2].prompt_logprobs.logprobs) == 5


def test_token_ids_exclude_the_stop_token(engine):
    request = build_request(engine, [5], logit_bias={7: 100}, stop_token_ids=frozenset({7}))
    [output] = generate(engine, [request])
    assert (output.token_ids, output.text, len(output.tokens)) == ([], "", 1)


def test_max_in_flight_bounds_how_far_the_input_is_read(engine):
    requests = iter([build_request(engine, [5], max_tokens=count) for count in (30, 1, 1, 1)])
    outputs = generate_as_completed(engine, requests, max_in_flight=2)
    assert len(next(outputs).tokens) == 1
    outputs.close()
    assert (len(list(requests)), engine.is_busy) == (2, False)


def test_a_deque_can_be_extended_between_outputs(engine):
    requests, lengths = deque([build_request(engine, [5], max_tokens=3)]), []
    for output in generate_as_completed(engine, requests):
        lengths.append(len(output.tokens))
        if output.tokens:
            requests.append(build_request(engine, [5], max_tokens=lengths[-1] - 1))
    assert lengths == [3, 2, 1, 0]


def test_an_invalid_or_repeated_request_aborts_the_others(engine):
    request = build_request(engine, [5])
    for invalid_request, error_type in (
        (build_request(engine, []), InvalidRequestError),
        (request, ValueError),
    ):
        with pytest.raises(error_type):
            generate(engine, [request, invalid_request])
        assert not engine.is_busy


def test_the_loglikelihood_of_an_output_is_the_sum_of_its_logprobs(engine):
    prompt = build_random_prompt(9)
    output = run_request(engine, prompt, "activation", logprobs=0)
    expected = sum(token.logprobs.logprob for token in output.tokens)
    pairs = [(prompt, output.token_ids), (prompt, [])]
    assert compute_loglikelihood(engine, output.request.method, pairs) == pytest.approx(
        [expected, 0], abs=1e-3
    )


def test_a_request_that_fails_while_it_is_added_has_an_output_for_each_choice(engine):
    grammar = Mock(copy=Mock(side_effect=MemoryError))
    request = build_request(engine, [1, 2], request={"n": 3, "grammar": grammar})
    outputs = generate(engine, [request])
    assert [(output.finished.choice_index, output.finished.reason) for output in outputs] == [
        (index, "error") for index in range(3)
    ]
