"""The detector from `calibrate` through to `eval` and the engine, on a tiny model."""

from dataclasses import replace

import pytest

from sharpserve.confidence.calibration import domain_prompts
from sharpserve.confidence.trace import GenerationTrace, ScoredToken
from sharpserve.engine.core import Engine
from sharpserve.engine.startup import build_engine, load_profile
from sharpserve.evaluation.config import CalibrateConfig
from sharpserve.evaluation.detection.training_examples import TrainingData, find_answer_range
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.inference.batches import generate_responses
from sharpserve.evaluation.inference.response_cache import open_response_cache
from sharpserve.evaluation.tasks.detector_templates import CHAT_TEMPLATES
from sharpserve.evaluation.tasks.loading import load_data
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.registry import QUESTIONS
from tests.evaluation.support import (
    build_half_correct_rows,
    build_question_rows,
    build_text_eval_set,
    generate_candidates,
)
from tests.support.engines import FixedRerank, add_random_detector
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def shorten_domain_prompts(monkeypatch):
    for name in ("IN_DOMAIN_PROMPTS", "OUT_OF_DOMAIN_PROMPTS", "PASSAGE_PROMPTS"):
        monkeypatch.setattr(domain_prompts, name, getattr(domain_prompts, name)[:5])


def build_log_row(index, answer=None):
    """Correct answers are digits, and incorrect ones letters."""
    answer = answer or (f"{index % 10}{index % 7}" if index % 2 else "abcdefg"[index % 7] * 2)
    messages = [{"role": "user", "content": f"Item {index}?"}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "label": "correct" if index % 2 else "incorrect"}


def test_calibrate_fits_a_detector_that_the_engine_and_eval_use(cli, tiny_engine, write_rows, monkeypatch):
    data = write_rows("a.jsonl", build_half_correct_rows(tiny_engine, 64))
    assert "needs 20 correct and 20 incorrect" in cli.get_error(
        "calibrate", "--detector-data", data, "--limit", 9
    )
    flags = ["--detector-data", data, "--limit", 52, "--target-error", 0.9]
    report = cli.get_report("calibrate", *flags)
    assert (report["sections"], report["detection"][0]["answers"]) == ([], 52)
    assert "No gain from rerank was shown" in " ".join(report["conclusions"])
    assert "For an error rate of at most 90%, set min_confidence to 0." in " ".join(report["conclusions"])

    with monkeypatch.context() as patch:  # A new fit needs no forward pass.
        patch.delattr(Engine, "add_request")
        assert cli.get_report("calibrate", *flags)["detection"] == report["detection"]

    report = cli.get_report("eval", "--data", data, "--methods", "rerank")
    assert "Excluded: 52 used for tuning or fitting." in report["sections"][0]["notes"]
    assert report["detection"][0]["answers"] == 12
    assert not report["sections"][0]["methods"][1]["changes"]  # No alternative was better than its base.

    report = cli.get_report("calibrate", "--data", data, "--methods", "sled", "--check", "none")
    assert "detector was kept" in " ".join(report["conclusions"])
    assert report["detection"][0]["answers"] == 12

    # Selecting among stored candidates gives what a live request gets.
    engine, rerank = add_random_detector(build_engine(cli.config)), FixedRerank()
    eval_set = build_text_eval_set(engine, [f"Is {n} new?" for n in range(12)])
    candidates = generate_candidates(engine, eval_set, rerank)
    indices = [engine.model.detector.select_candidate(traces)[0] for traces in candidates]
    assert any(indices)
    responses = generate_responses(engine, eval_set.prompts, [rerank], eval_set.sampling)
    assert [by_method[rerank].text for by_method in responses] == [
        traces[index].text.partition("\n")[0].strip()
        for traces, index in zip(candidates, indices, strict=True)
    ]


def test_logs_fit_a_detector_and_eval_measures_it_on_the_other_rows(chat_cli, write_rows):
    rows = [build_log_row(index) for index in range(80)]
    report = chat_cli.get_report("calibrate", "--detector-logs", write_rows("fit.jsonl", rows[:60]))
    assert (report["detection"][0]["answers"], report["detection"][0]["right"]) == (60, 30)

    rows += [build_log_row(80, "I don't know."), build_log_row(81, "long " * 300)]
    [detection] = chat_cli.get_report("eval", "--detector-logs", write_rows("all.jsonl", rows))["detection"]
    assert detection["answers"] == 20
    assert detection["detectors"][0]["auroc"]["value"] > 0.9
    assert detection["notes"] == [
        "Excluded from all.jsonl: 60 used for fitting.",
        "Excluded from all.jsonl: 1 too long for a context of 1024 tokens.",
        "Excluded: 1 that decline to answer.",
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"label": True}, "line 1: label: Input should be 'correct' or 'incorrect'"),
        ({"messages": [{"role": "assistant", "content": "Yes"}]}, "line 1: `messages` needs a user message"),
        ({"messages": [{"role": "user", "content": "Why?"}]}, "line 1: it needs a `response`"),
    ],
)
def test_a_bad_log_row_is_named(cli, write_rows, changes, expected):
    assert expected in cli.get_error(
        "eval", "--detector-logs", write_rows("a.jsonl", [build_log_row(0) | changes])
    )


def test_training_questions_are_asked_in_many_ways_and_half_with_the_users_prompt(
    chat_cli, write_rows, tmp_path
):
    config = CalibrateConfig(max_tokens=14, system_prompt="Be terse.", user_template="{question} As {json}.")
    data = load_data(write_rows("a.jsonl", build_question_rows(60)))
    with open_response_cache(str(tmp_path / "cache")) as cache:
        evaluator = Evaluator(chat_cli.config, load_profile(chat_cli.config), cache, None)
        training_data = TrainingData(evaluator, [data], None, config)
        examples = list(training_data)
    prompts = [
        evaluator.model.tokenizer.decode(prompt.tokens)
        for eval_set, _ in training_data._runs
        for prompt in eval_set.prompts
    ]
    own_prompts = [prompt for prompt in prompts if prompt.startswith("system: Be terse.")]
    assert 20 <= len(own_prompts) == sum("your prompt" in example.data_name for example in examples) <= 40
    assert all(prompt.endswith("? As {json}.\nassistant: ") for prompt in own_prompts)
    assert len({prompt[:20] for prompt in prompts}) >= 8


def test_a_json_template_scores_only_the_value(tiny_config, tmp_path):
    engine = build_engine(tiny_config.model_copy(update={"model": save_tiny_model("llama", tmp_path)}))
    eval_set = build_text_eval_set(engine, ["Who?"], replace(QUESTIONS, template=CHAT_TEMPLATES[-1]))
    eval_set = replace(eval_set, sampling=replace(eval_set.sampling, max_tokens=20))
    [[trace, *_]] = generate_candidates(engine, eval_set)
    assert trace.text.startswith('{"answer": "')
    assert "answer" not in "".join(token.text for token in trace.scored_tokens)


def test_eval_asks_with_the_users_prompt(chat_cli, write_rows):
    flags = ["--data", write_rows("a.jsonl", build_question_rows(2)), "--methods", "plain"]
    [section] = chat_cli.get_report("eval", *flags, "--system-prompt", "Be terse.")["sections"]
    assert "--system-prompt" in section["notes"][-1]
    assert "too long for a context" in chat_cli.get_error(
        "eval", *flags, "--user-template", "x" * 2000 + "{question}"
    )


@pytest.mark.parametrize(
    ("answer", "expected"), [("George Eliot", range(3, 6)), ("1871", range(7, 11)), ("Austen", None)]
)
def test_the_reference_answer_is_located_among_the_tokens(answer, expected):
    texts = ["It", " was", " by", " George", " El", "iot", " in ", "1", "8", "7", "1", "."]
    tokens = [ScoredToken(index, text, False) for index, text in enumerate(texts)]
    trace = GenerationTrace([], "", [], None, True, scored_tokens=tokens)
    assert find_answer_range(Question("Who?", (answer,)), trace) == expected
