"""No client's work, however long or costly, keeps a short request waiting, and none starves."""

from unittest.mock import Mock

import pytest

from tests.support.engines import (
    add_random_detector,
    build_random_prompt,
    restart_engine,
    run_steps,
    run_until_first_token,
    run_until_idle,
    submit_request,
)

COSTLY_SLED = {"method": "sled", "top": 100, "steps": 100}


def submit_long_request(engine, workload, client_index):
    prompt = build_random_prompt(8 if workload in ("long outputs", "many choices") else 400, client_index)
    method = {"costly scoring": COSTLY_SLED, "scoring": "ndad"}.get(workload, "plain")
    request = {
        "group_id": str(client_index),
        "logprob_start_len": 1 if "scoring" in workload else None,
        "n": 64 if workload == "many choices" and client_index < 3 else 1,
    }
    submit_request(engine, prompt, method, max_tokens=100, request=request)


def count_steps_to_first_token(engine):
    output = submit_request(engine, build_random_prompt(30, 999), "activation", request={"group_id": "new"})
    return run_until_first_token(engine, output)


@pytest.mark.slow
@pytest.mark.parametrize("warm_up_steps", [0, 3, 12])
@pytest.mark.parametrize(
    "workload", ["long outputs", "many choices", "long prompts", "scoring", "costly scoring"]
)
def test_a_short_request_starts_within_five_steps_among_64_clients(engine, workload, warm_up_steps):
    engine = restart_engine(engine, page_count=2048)
    for client_index in range(64):
        submit_long_request(engine, workload, client_index)
    run_steps(engine, warm_up_steps)
    assert count_steps_to_first_token(engine) <= 5


def test_a_short_request_preempts_a_long_one(engine):
    engine = restart_engine(engine, page_count=26, speculative_rows=0)
    long_outputs = [
        submit_request(engine, build_random_prompt(385, seed), max_tokens=30, request={"group_id": str(seed)})
        for seed in range(2)
    ]
    run_steps(engine, 8)
    assert engine.page_pool.num_available_pages == 0
    assert count_steps_to_first_token(engine) <= 5
    run_until_idle(engine)
    assert [len(output.tokens) for output in long_outputs] == [30, 30]


def test_forks_that_wait_for_pages_do_not_delay_a_short_request(engine):
    engine = restart_engine(add_random_detector(restart_engine(engine)), page_count=16)
    method = {"method": "rerank", "branch_below": 0.999}
    for index in range(4):
        prompt = build_random_prompt(120, index)
        submit_request(engine, prompt, method, max_tokens=3, request={"group_id": str(index)})
    run_steps(engine, 4)
    assert len(engine.scheduler.waiting) >= 4
    assert count_steps_to_first_token(engine) <= 5


def test_a_step_scores_fewer_tokens_under_a_costly_method(engine):
    def count_scheduled_tokens(method):
        new_engine = restart_engine(engine)
        submit_request(new_engine, build_random_prompt(500), method, request={"logprob_start_len": 1})
        [scheduled] = new_engine.scheduler.schedule()
        return scheduled.token_counts[0]

    assert count_scheduled_tokens(COSTLY_SLED) < count_scheduled_tokens("plain") / 5


def test_sequences_beyond_max_num_seqs_run_round_robin(engine):
    engine = restart_engine(engine, max_num_seqs=2, speculative_rows=0)
    outputs = [
        submit_request(engine, [index + 1], max_tokens=99, request={"group_id": str(index)})
        for index in range(5)
    ]
    run_steps(engine, 21)
    assert [len(output.tokens) for output in outputs] == [11, 11, 11, 11, 0]


@pytest.mark.slow
@pytest.mark.parametrize("client_count", [6, 14])
def test_continuous_short_requests_do_not_starve_a_long_prompt(engine, client_count):
    engine = restart_engine(engine, page_count=20, max_num_seqs=12, speculative_rows=0)
    outputs, long_output = {}, None
    for step in range(250):
        for index in range(client_count):
            if index not in outputs or len(outputs[index].tokens) == 9 + index:
                prompt, request = build_random_prompt(25, step * 99 + index), {"group_id": f"{step}/{index}"}
                outputs[index] = submit_request(engine, prompt, max_tokens=9 + index, request=request)
        if step == 10:
            long_output = submit_request(engine, build_random_prompt(440, -1), request={"group_id": "long"})
        run_steps(engine, 1)
    assert len(long_output.tokens) == 6


def test_a_full_pool_costs_few_lookups_however_long_the_queue(engine, monkeypatch):
    engine = restart_engine(engine, page_count=4)
    for index in range(50):
        submit_request(engine, build_random_prompt(100, index), request={"group_id": str(index)})
    run_steps(engine, 1)
    monkeypatch.setattr(
        engine.page_pool, "find_prefix", find_prefix := Mock(wraps=engine.page_pool.find_prefix)
    )
    run_steps(engine, 1)
    assert 0 < find_prefix.call_count <= 8
