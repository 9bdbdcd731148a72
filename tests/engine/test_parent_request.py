"""`n` and `rerank`, against requests that run each choice or candidate alone."""

import math

import pytest
import torch

from sharpserve.cache.prefix import count_common_prefix
from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.selection import LOOKAHEAD_TOKENS
from sharpserve.confidence.trace import MAX_SCORED_TOKENS
from sharpserve.engine.outputs import Finished, PromptLogprobs
from tests.support.engines import (
    FixedRerank,
    add_random_detector,
    build_random_prompt,
    restart_engine,
    run_request,
    run_steps,
    run_until_first_token,
    run_until_idle,
    submit_request,
)

MAX_TOKENS = 8
WITH_TRACE = {"confidence": True, "return_trace": True}


class ForcingGrammar:
    """Allows only the token that `forced` has for an output index, and any token at other indices."""

    def __init__(self, forced, index=0):
        self.forced, self.index = forced, index

    def apply_token_bitmask(self, logits):
        if (token := self.forced.get(self.index)) is not None:
            logits[:token] = logits[token + 1 :] = -math.inf

    def is_forced(self, token):
        return False

    def advance(self, token):
        assert token == self.forced.get(self.index, token)
        self.index += 1

    def copy(self):
        return ForcingGrammar(self.forced, self.index)


def find_free_index(forced):
    return min(set(range(MAX_TOKENS + 1)) - set(forced or ()))


def submit_rerank(engine, prompt, forced=None, *, request=None, **sampling):
    """It forks at the first token that `forced` leaves free."""
    method = FixedRerank(fork_index=find_free_index(forced))
    fields = {"method": method, "grammar": forced and ForcingGrammar(forced)}
    return submit_request(
        engine, prompt, request=fields | (request or {}), **{"max_tokens": MAX_TOKENS} | sampling
    )


def run_candidates_alone(engine, prompt, forced, **sampling):
    """The candidates of `submit_rerank`, each from a plain request with its token forced."""

    def run_candidate(forced_tokens):
        request = WITH_TRACE | {"grammar": ForcingGrammar(forced_tokens)}
        return run_request(
            engine, prompt, request=request, **{"max_tokens": MAX_TOKENS, "logprobs": 4} | sampling
        )

    base = run_candidate(forced)
    fork_index = find_free_index(forced)
    excluded = {base.tokens[fork_index].id, *sampling.get("stop_token_ids", ())}
    tokens = [token for token, _ in base.tokens[fork_index].logprobs.top if token not in excluded]
    return [base, *(run_candidate(forced | {fork_index: token}) for token in tokens[:3])]


def count_computed_rows(engine, monkeypatch):
    backend, row_counts = engine.loaded_model.backend, []
    forward = backend.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            backend,
            "forward",
            lambda batch, states: (row_counts.append(len(batch.tokens)), forward(batch, states)),
        )
        run_until_idle(engine)
    return row_counts


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_seqs": 1}, {"page_count": 7}, {"page_count": 7, "overlap_scheduling": True}],
    ids=str,
)
def test_the_selected_candidate_does_not_depend_on_scheduling(engine, settings):
    # The forks fall before, on and after a page boundary.
    cases = [(build_random_prompt(61, count), dict.fromkeys(range(count), 9)) for count in range(6)]
    expected = []
    for prompt, forced in cases:
        candidates = run_candidates_alone(engine, prompt, forced)
        index, _ = engine.model.detector.select_candidate([item.finished.trace for item in candidates])
        expected.append((candidates[index].token_ids, [len(forced)] if index else []))
    assert any(changed_indices for _, changed_indices in expected)

    engine = restart_engine(engine, **settings)
    outputs = [submit_rerank(engine, *case) for case in cases]
    run_until_idle(engine)
    for output, (token_ids, changed_indices) in zip(outputs, expected, strict=True):
        assert output.token_ids == token_ids
        assert [index for index, token in enumerate(output.tokens) if token.is_changed] == changed_indices
        assert output.stats.completion_tokens == MAX_TOKENS
        assert (output.finished.confidence, output.finished.trace, output.tokens[0].token_stats) == (
            None,
        ) * 3
    assert engine.get_stats().kv_pages_used == 0


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"overlap_scheduling": True, "entropy_cache_bytes": 0}], ids=str)
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.0, "seed": 5},
        {"repetition_penalty": 1.5, "frequency_penalty": 2.0, "logit_bias": {9: 3}},
        {"min_tokens": 5, "stop_token_ids": frozenset({7}), "logit_bias": {7: 30}},
    ],
    ids=["seed", "penalties", "min_tokens"],
)
def test_a_fork_inherits_the_sampling_state_and_the_trace(engine, sampling, settings):
    engine, prompt = add_random_detector(engine), build_random_prompt(20)
    forced = {0: 9, 1: 9, 2: 9, 6: 11}  # The repeats are accepted as draft tokens.
    candidates = run_candidates_alone(engine, prompt, forced, **sampling)
    expected_traces = [candidate.finished.trace for candidate in candidates]
    index, confidence = engine.model.detector.select_candidate(expected_traces)

    engine = restart_engine(engine, **settings)
    output = submit_rerank(engine, prompt, forced, request=WITH_TRACE, **sampling)
    run_until_idle(engine)
    assert len(expected_traces) > 1
    for trace, expected in zip(output.finished.candidate_traces, expected_traces, strict=True):
        assert (trace.tokens, trace.text) == (expected.tokens, expected.text)
        torch.testing.assert_close(trace.token_stats, expected.token_stats, atol=1e-4, rtol=0)
        torch.testing.assert_close(trace.hidden_states, expected.hidden_states, atol=1e-4, rtol=1e-4)
    assert output.token_ids == output.finished.trace.tokens == candidates[index].token_ids
    assert output.finished.confidence.score == pytest.approx(confidence.score, abs=1e-4)


def test_a_forced_token_can_complete_a_stop_string(engine):
    prompt, decode = build_random_prompt(20), engine.model.tokenizer.decode
    first, second, third = engine.model.tokenizer.encode("abc", add_special_tokens=False)
    options = {"logit_bias": {second: 31, third: 28}, "stop": (decode([first, third]),), "max_tokens": 2}
    output = submit_rerank(engine, prompt, {0: first}, request=WITH_TRACE, **options)
    run_until_idle(engine)
    assert [trace.tokens for trace in output.finished.candidate_traces[:2]] == [
        [first, second],
        [first, third],
    ]


def test_logprobs_are_those_of_the_selected_tokens(engine, monkeypatch):
    monkeypatch.setattr(engine.model.detector, "select_candidate", lambda traces: (2, Confidence(0.5, False)))
    output = submit_rerank(engine, build_random_prompt(20), logprobs=3)
    run_until_idle(engine)
    token = output.tokens[0]
    assert (len(token.logprobs.top), token.logprobs.top[2]) == (3, (token.id, token.logprobs.logprob))


@pytest.mark.parametrize(("forced_count", "expected"), [(2, [20, 1, 1, 1, 1, 3, 3]), (5, [20, 1, 1, 1, 1])])
def test_shared_tokens_are_computed_once(engine, monkeypatch, forced_count, expected):
    engine = restart_engine(engine, speculative_rows=0)
    output = submit_rerank(
        engine, build_random_prompt(20), dict.fromkeys(range(forced_count), 9), max_tokens=5
    )
    assert count_computed_rows(engine, monkeypatch) == expected
    assert (len(output.tokens), output.stats.entropy_positions) == (5, 0)


@pytest.mark.parametrize("selected_index", [0, 2])
def test_only_the_selected_candidate_decodes_beyond_the_horizon(engine, monkeypatch, selected_index):
    engine, lengths = restart_engine(engine, speculative_rows=0), []

    def select_candidate(traces):
        lengths.extend(len(trace.tokens) for trace in traces)
        return selected_index, Confidence(0.25, False)

    monkeypatch.setattr(engine.model.detector, "select_candidate", select_candidate)
    output = submit_rerank(engine, build_random_prompt(20), max_tokens=12)
    alternative_rows = [3] * (LOOKAHEAD_TOKENS - 1) + [1] * (12 - LOOKAHEAD_TOKENS) * bool(selected_index)
    assert count_computed_rows(engine, monkeypatch) == [20, *[1] * 11, *alternative_rows]
    assert (lengths, len(output.tokens)) == ([12, *[LOOKAHEAD_TOKENS] * 3], 12)


def test_without_evidence_of_a_gain_rerank_computes_only_what_plain_does(engine, monkeypatch):
    engine = restart_engine(add_random_detector(engine), speculative_rows=0)
    monkeypatch.setattr(engine.model.detector, "can_improve_answer", lambda trace: False)
    output = submit_request(engine, prompt := build_random_prompt(20), "rerank", max_tokens=5)
    assert count_computed_rows(engine, monkeypatch) == [20, 1, 1, 1, 1]
    assert output.token_ids == run_request(engine, prompt, max_tokens=5).token_ids


@pytest.mark.parametrize("fact_index", [2, 5])
def test_rerank_forks_where_the_locator_finds_the_fact(engine, monkeypatch, fact_index):
    """Every token is uncertain. The locator is a step function of its feature log1p(index)."""
    engine = add_random_detector(engine)
    locator = torch.zeros_like(engine.model.detector.locator)
    locator[4], locator[-1] = 1000, -1000 * math.log(fact_index + 0.5)
    monkeypatch.setattr(engine.model.detector, "locator", locator)
    monkeypatch.setattr(engine.model.detector, "_directions", {})
    output = run_request(engine, build_random_prompt(20), "rerank", request=WITH_TRACE, max_tokens=MAX_TOKENS)
    base, *alternatives = output.finished.candidate_traces
    assert [count_common_prefix(base.tokens, trace.tokens) for trace in alternatives] == [fact_index] * 3


def test_no_candidate_takes_a_disallowed_token(engine):
    method, forced = FixedRerank(), dict.fromkeys(range(MAX_TOKENS), 7)
    output = submit_rerank(engine, build_random_prompt(20), forced, request={"method": method})
    run_until_idle(engine)
    assert output.token_ids == [7] * MAX_TOKENS


def test_an_output_too_long_to_score_is_plain_and_streams(engine):
    prompt, max_tokens = build_random_prompt(20), MAX_SCORED_TOKENS + 20
    expected = run_request(engine, prompt, max_tokens=max_tokens).token_ids
    output = submit_rerank(engine, prompt, max_tokens=max_tokens)
    run_until_first_token(engine, output)
    assert len(engine.scheduler.running) == 1
    run_until_idle(engine)
    assert output.token_ids == expected


def test_aborting_rerank_ends_every_candidate_and_emits_no_token(engine):
    output = submit_rerank(engine, build_random_prompt(20))
    run_steps(engine, MAX_TOKENS + 2)
    assert len(engine.scheduler.running) == 3
    engine.abort_request(output.request)
    assert (output.finished.reason, output.token_ids, engine.is_busy) == ("cancelled", [], False)
    assert engine.get_stats().kv_pages_used == 0


@pytest.mark.parametrize("method", ["ndad", "rerank"])
def test_each_choice_equals_a_request_with_its_seed(engine, method):
    engine, prompt = add_random_detector(engine), build_random_prompt(75)
    sampling = {"temperature": 1.0, "seed": 5}
    output = run_request(
        engine, prompt, method, request={"n": 3, "grammar": ForcingGrammar({1: 9})}, **sampling
    )
    choices = [output.get_choice(index) for index in range(3)]
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
    assert [choice.stats.cached_tokens for choice in choices] == [0, 74, 74]
    assert [event.is_last for event in output.events if isinstance(event, Finished)] == [False, False, True]
    assert output.events[-1].is_last
    alone = run_request(engine, prompt, method, request={"grammar": ForcingGrammar({1: 9})}, **sampling)
    assert choices[0].token_ids == alone.token_ids


def test_prompt_logprobs_come_once_and_before_any_token(engine):
    engine, prompt = restart_engine(engine, max_num_batched_tokens=16), build_random_prompt(75)
    run_request(engine, prompt)  # The other choices find the prompt cached, and finish first.
    output = run_request(engine, prompt, max_tokens=1, request={"n": 3, "logprob_start_len": 1})
    assert isinstance(output.events[0], PromptLogprobs)
    assert (len(output.prompt_logprobs), len(output.tokens), output.events[-1].is_last) == (74, 3, True)


@pytest.mark.parametrize("method", ["plain", "rerank"])
def test_aborting_ends_every_choice(engine, method):
    engine = add_random_detector(engine)
    output = submit_request(engine, build_random_prompt(20), method, request={"n": 3, "logprob_start_len": 1})
    engine.abort_request(output.request)
    assert [(event.reason, event.choice_index) for event in output.events] == [
        ("cancelled", i) for i in range(3)
    ]
    assert (output.events[-1].is_last, engine.is_busy) == (True, False)


def test_a_choice_that_cannot_start_fails_the_request(engine, monkeypatch):
    grammar = ForcingGrammar({})
    monkeypatch.setattr(grammar, "copy", iter([grammar.copy()]).__next__)
    output = submit_request(engine, [5], request={"n": 3, "grammar": grammar})
    assert [(event.reason, event.is_last) for event in output.events] == [("error", False), ("error", True)]
    assert not engine.is_busy
