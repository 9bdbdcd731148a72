"""`grounded` in the engine, with a checker whose spans are three tokens long."""

import copy
import operator
import tracemalloc
from itertools import islice

import pytest

from sharpserve.decoding.methods.grounded import Grounded
from sharpserve.engine.output_processor import OutputProcessor
from sharpserve.engine.request import CheckedSpan
from tests.support.engines import (
    add_random_grounding_detector,
    build_random_prompt,
    restart_engine,
    run_request,
    run_until_idle,
    submit_request,
)
from tests.support.grounding import assert_projections_match_reference
from tests.support.hf_comparison import build_unprofiled_engine
from tests.support.hybrid_models import save_hybrid_model

PROMPT = build_random_prompt(40)
SPAN_LENGTH = 3


class FixedLengthChecker:
    """`score_span` maps a span's index and token ids to its score. The next token completes a span."""

    def __init__(self, score_span):
        self.score_span, self.token_ids = score_span, ()

    def add_token(self, token):
        spans = self.build_spans() if self.token_ids and len(self.token_ids) % SPAN_LENGTH == 0 else []
        self.token_ids += (token.id,)
        return spans

    def finish_output(self, reason):
        return self.build_spans(is_truncated=True) if reason == "length" else []

    def build_spans(self, **fields):
        end = len(self.token_ids)
        span_index = (end - 1) // SPAN_LENGTH
        start = span_index * SPAN_LENGTH
        token_ids = self.token_ids[start:]
        return [
            CheckedSpan(start, end, end, str(token_ids), self.score_span(span_index, token_ids), **fields)
        ]

    def find_quote(self, span):
        return ""

    def copy(self):
        return copy.copy(self)


@pytest.fixture
def engine(engine_for):
    engine = add_random_grounding_detector(engine_for("mistral"))
    assert engine.model.eos_token_ids
    return engine


def submit_grounded(engine, score_span, *, request=None, **sampling):
    fields = {"method": Grounded(), "grounding": True, "span_checker": FixedLengthChecker(score_span)}
    sampling = {"max_tokens": 12, "ignore_eos": False} | sampling
    return submit_request(engine, PROMPT, request=fields | (request or {}), **sampling)


def run_grounded(engine, *arguments, **options):
    output = submit_grounded(engine, *arguments, **options)
    run_until_idle(engine)
    assert engine.get_stats().kv_pages_used == 0
    return output


def score_by_hash(span_index, token_ids):
    return sum(token_ids) * 7919 % 100 / 100


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_answer_that_passes_is_the_plain_answer_in_as_many_steps(engine, temperature):
    plain = submit_request(engine, PROMPT, max_tokens=12, temperature=temperature, seed=1)
    step_count = run_until_idle(engine)
    engine = restart_engine(engine)
    output = submit_grounded(engine, lambda *_: 1, temperature=temperature, seed=1)
    emitted_counts = [len(output.tokens) for _ in engine.run_steps()]
    assert (output.token_ids, len(emitted_counts)) == (plain.token_ids, step_count)
    assert {0, 3, 12} <= set(emitted_counts) <= {0, 3, 6, 9, 12}  # Draft tokens can skip a count.
    assert (output.finished.reason, output.finished.num_rewinds) == ("length", 0)


def test_the_best_of_the_most_probable_alternatives_replaces_a_span(engine):
    plain = run_request(engine, PROMPT, max_tokens=12, logprobs=5)
    alternatives = [
        (logprob, index, token)
        for index in (3, 4, 5)
        for token, logprob in plain.tokens[index].logprobs.top[1:]
    ]
    scores = {}
    for score, (_, index, token) in zip(
        [0.6, 0.1, 0.9, 0.7], sorted(alternatives, reverse=True), strict=False
    ):
        prefix = [*plain.token_ids[:index], token]
        token_ids = prefix + run_request(engine, PROMPT + prefix, max_tokens=12 - len(prefix)).token_ids
        scores[tuple(token_ids[3:6])] = score
        if score == 0.9:
            expected_ids, fork_index = token_ids, index
    scored_spans = set()

    def score_span(span_index, token_ids):
        if span_index != 1:
            return 1
        scored_spans.add(token_ids)
        return scores.get(token_ids, 0)

    output = run_grounded(engine, score_span, logprobs=0)
    assert scored_spans == {tuple(plain.token_ids[3:6]), *scores}
    assert output.token_ids == expected_ids
    assert [index for index, token in enumerate(output.tokens) if token.is_changed] == [fork_index]
    assert output.tokens[fork_index].logprobs.logprob == pytest.approx(sorted(alternatives)[-3][0], abs=1e-4)
    assert (output.stats.completion_tokens, output.finished.num_rewinds) == (12, 1)
    assert_projections_match_reference(engine, output)


def test_the_top_token_is_a_candidate_if_sampling_passed_over_it(engine):
    sampling = {"temperature": 2, "seed": 0, "logprobs": 1}
    sampled = run_request(engine, PROMPT, max_tokens=SPAN_LENGTH, **sampling).tokens
    top_tokens = [token.logprobs.top[0][0] for token in sampled]
    assert all(token.id != top_token for token, top_token in zip(sampled, top_tokens, strict=True))
    output = run_grounded(engine, lambda _, ids: float(any(map(operator.eq, ids, top_tokens))), **sampling)
    assert any(map(operator.eq, output.token_ids, top_tokens))


def test_a_replacement_continues_the_random_sequence_of_its_seed(engine):
    sampling = {"temperature": 1000, "seed": 0}  # The noise alone then determines each token.
    plain_ids = run_request(engine, PROMPT, max_tokens=12, **sampling).token_ids
    output = run_grounded(engine, lambda _, ids: float(ids != tuple(plain_ids[3:6])), **sampling)
    assert output.finished.num_rewinds == 1
    assert output.token_ids[6:] == plain_ids[6:]


def test_a_rewind_does_not_process_the_shared_tokens_again(engine, monkeypatch):
    rejected = tuple(run_request(engine, PROMPT, max_tokens=12).token_ids[9:])
    process_outputs, token_indices = OutputProcessor.process_outputs, []

    def record_positions(processor, output):
        token_indices.extend(position.token_index - len(PROMPT) for position in output.positions)
        return process_outputs(processor, output)

    monkeypatch.setattr(OutputProcessor, "process_outputs", record_positions)
    output = run_grounded(engine, lambda _, token_ids: token_ids != rejected, max_tokens=15)
    assert (len(output.tokens), output.finished.num_rewinds) == (15, 1)
    assert [index for index in token_indices if index < 9] == list(range(9))


@pytest.mark.parametrize(("passing_count", "reason"), [(0, "stop"), (2, "stop"), (3, "length")])
def test_the_output_ends_before_a_span_without_a_replacement(engine, passing_count, reason):
    plain = run_request(engine, PROMPT, max_tokens=12)
    output = run_grounded(engine, lambda span_index, _: 1 if span_index < passing_count else 0.25)
    assert output.token_ids[:-1] == plain.token_ids[: SPAN_LENGTH * passing_count]
    assert (output.tokens[-1].is_stop_token, output.finished.reason) == (True, reason)
    assert output.finished.refused_score == (None if passing_count else 0.25)
    if passing_count:
        assert_projections_match_reference(engine, output)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 1])
def test_choices_do_not_depend_on_scheduling(engine, temperature):
    results = []
    for settings in ({}, {"overlap_scheduling": True}, {"max_num_seqs": 1}, {"page_count": 4}):
        output = run_grounded(
            restart_engine(engine, **settings),
            score_by_hash,
            request={"n": 2},
            temperature=temperature,
            seed=3,
        )
        choices = [output.get_choice(index) for index in range(2)]
        results.append([(choice.token_ids, choice.finished.num_rewinds) for choice in choices])
    assert results == results[:1] * 4
    assert any(num_rewinds for _, num_rewinds in results[0])


@pytest.mark.slow
def test_a_hybrid_model_rewinds_from_a_snapshot_within_the_output(tmp_path):
    engine = add_random_grounding_detector(build_unprofiled_engine(save_hybrid_model("qwen3_next", tmp_path)))
    rejected = tuple(run_request(engine, PROMPT, max_tokens=30).token_ids[27:])
    engine, candidates = restart_engine(engine), set()
    output = submit_grounded(engine, lambda _, token_ids: token_ids != rejected, max_tokens=33, logprobs=0)
    for _ in engine.run_steps():
        candidates.update(engine.scheduler.running)
    assert output.finished.num_rewinds == 1
    assert max(sequence.num_cached_tokens for sequence in candidates) == 64

    options = {"max_tokens": 0, "logprobs": 0, "request": {"logprob_start_len": len(PROMPT)}}
    expected = run_request(restart_engine(engine), PROMPT + output.token_ids, **options).prompt_logprobs
    actual = [token.logprobs.logprob for token in output.tokens]
    assert actual == pytest.approx([entry.logprob for entry in expected], abs=1e-3)


@pytest.mark.slow
def test_a_buffered_token_takes_little_memory(engine, monkeypatch):
    monkeypatch.setattr(FixedLengthChecker, "add_token", lambda *_: [])
    output, steps = submit_grounded(engine, None, max_tokens=50, min_tokens=50), engine.run_steps()
    next(steps)
    tracemalloc.start()
    step_count = len(list(islice(steps, 20)))
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    engine.abort_request(output.request)
    assert allocated_bytes < 15_000 * step_count


def test_an_abort_during_a_rewind_frees_every_candidate(engine):
    output = submit_grounded(engine, lambda *_: 0)
    assert any(engine.get_stats().waiting == {"grounded": 4} for _ in engine.run_steps())
    engine.abort_request(output.request)
    assert (engine.is_busy, output.tokens, output.finished.reason) == (False, [], "cancelled")


def test_a_failing_checker_fails_only_its_request(engine):
    failing = submit_grounded(engine, lambda *_: 1 / 0)
    assert run_grounded(engine, lambda *_: 1).finished.reason == "length"
    assert failing.finished.reason == "error"
