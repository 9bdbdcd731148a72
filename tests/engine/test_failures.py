"""A failure affects only its own request, and every request gets a final event."""

import queue

import pytest
import torch

from sharpserve.confidence.answer_scores import Detector
from sharpserve.decoding.methods.activation import Activation
from sharpserve.engine.client.threaded import ThreadedEngineClient
from sharpserve.engine.outputs import Finished
from tests.support.engines import (
    FixedRerank,
    build_random_prompt,
    build_request,
    restart_engine,
    run_request,
    run_steps,
    run_until_idle,
    submit_request,
)


@pytest.mark.parametrize("failing_stage", ["bitmask", "advance", "method"])
def test_a_failing_grammar_or_method_fails_one_request(engine, monkeypatch, caplog, failing_stage):
    secret, process_logits = "the user's " + "words", Activation.process_logits

    def fail_in_stage(stage):
        if stage == failing_stage:
            raise ValueError(secret)

    class FailingGrammar:
        def apply_token_bitmask(self, logits):
            logits[3] = 1000
            fail_in_stage("bitmask")

        def advance(self, token):
            fail_in_stage("advance")

    def process_or_fail(self, context):
        if (context.logits == 1000).any():
            fail_in_stage("method")
        return process_logits(self, context)

    expected = run_request(engine, build_random_prompt(9), "activation").token_ids
    monkeypatch.setattr(Activation, "process_logits", process_or_fail)
    failing = submit_request(
        engine, build_random_prompt(9, 1), "activation", request={"grammar": FailingGrammar()}
    )
    other = run_request(engine, build_random_prompt(9), "activation")
    assert (failing.finished.reason, other.token_ids) == ("error", expected)
    assert engine.get_stats().kv_pages_used == 0
    assert "ValueError" in caplog.text
    assert secret not in caplog.text + failing.finished.error


@pytest.mark.parametrize("max_candidates", [0, 1])
def test_a_failing_detector_fails_one_request(engine, monkeypatch, max_candidates):
    select_candidate = Detector.select_candidate

    def select_or_fail(self, candidates):
        assert len(candidates) <= max_candidates
        return select_candidate(self, candidates)

    monkeypatch.setattr(Detector, "select_candidate", select_or_fail)
    request = {"method": FixedRerank(), "confidence": True}
    failing = submit_request(engine, build_random_prompt(9), request=request)
    other = run_request(engine, build_random_prompt(9), max_tokens=20)
    assert (failing.finished.reason, failing.token_ids, len(other.token_ids)) == ("error", [], 20)
    assert engine.get_stats().kv_pages_used == 0


@pytest.mark.parametrize("overlap_scheduling", [False, True])
@pytest.mark.parametrize("stage", ["forward", "compute_logits", "accumulate_entropy", "rescore_candidates"])
def test_a_failed_allocation_fails_the_largest_request(engine, monkeypatch, stage, overlap_scheduling):
    small_arguments, sampling = (
        (build_random_prompt(9), "activation"),
        {"frequency_penalty": 0.5, "max_tokens": 12},
    )
    expected = run_request(engine, *small_arguments, **sampling)
    engine = restart_engine(engine, overlap_scheduling=overlap_scheduling)
    small = submit_request(engine, *small_arguments, **sampling)
    run_steps(engine, 3)
    large = submit_request(
        engine, build_random_prompt(200, 1), "activation", request={"logprob_start_len": 1}
    )
    with monkeypatch.context() as patch:
        backend = engine.loaded_model.backend
        target = backend if stage == "forward" else backend.lm_head
        patch.setattr(target, stage, lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
        run_steps(engine, 1)
    run_until_idle(engine)
    assert (large.finished.reason, small.token_ids) == ("error", expected.token_ids)
    assert engine.get_stats().kv_pages_used == 0


@pytest.fixture
def client(engine, monkeypatch):
    # Freezing the heap runs a full collection, and would outlast the test.
    monkeypatch.setattr("sharpserve.engine.client.base.freeze_heap", lambda: None)
    client = ThreadedEngineClient(lambda: engine)
    client.start()
    client.wait_until_ready()
    yield client
    client.stop()


def wait_for_finish(client, prompt=(1, 2), on_event=lambda request: None):
    events, request = queue.SimpleQueue(), build_request(client, list(prompt), max_tokens=None)
    client.add_request(request, lambda event: (events.put(event), on_event(request)))
    while not isinstance(event := events.get(timeout=30), Finished):
        pass
    return event


def test_aborting_stops_a_request_within_a_step(client):
    finished = wait_for_finish(client, on_event=client.abort_request)
    assert (finished.reason, finished.stats.completion_tokens) == ("cancelled", 1)
    assert not client.get_stats().running


def test_an_id_outside_the_vocabulary_never_reaches_the_model(client):
    assert wait_for_finish(client, prompt=[10**6]).reason == "error"
    assert client.state == "ready"


def test_a_dead_engine_fails_running_and_later_requests(client, engine, monkeypatch):
    monkeypatch.setattr(engine.loaded_model.backend, "forward", lambda batch, states: 1 / 0)
    assert [wait_for_finish(client).reason for _ in range(2)] == ["error", "error"]
    assert client.state == "dead"
