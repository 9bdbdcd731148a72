from types import SimpleNamespace

import numpy as np
import pytest

from sharpserve.engine.request import SamplingParams
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.scoring.results import ScoredResponses, TaskResults
from sharpserve.evaluation.tasks.eval_set import EvalSet
from sharpserve.evaluation.tasks.question import ModelResponse, Question
from sharpserve.evaluation.tasks.registry import QUESTIONS
from sharpserve.evaluation.tuning.search import (
    cross_validate,
    search_hyperparameters,
    select_default_method,
    split_into_folds,
)


def build_stub_eval_set(contexts, name="mine"):
    questions = [Question(f"Question {n}", ("x",), context=context) for n, context in enumerate(contexts)]
    return EvalSet(name, QUESTIONS, questions, [], SamplingParams(), [])


def build_scored_responses(scores, name=""):
    return ScoredResponses(
        {"name": name}, [ModelResponse(name)] * len(scores), {"accuracy": np.array(scores, float)}
    )


def test_each_fold_gets_the_settings_that_scored_best_on_the_other():
    candidates = [build_scored_responses([1, 1, 0, 0], "early"), build_scored_responses([0, 1, 1, 1], "late")]
    held_out = cross_validate(candidates, np.array([True, True, False, False]), "accuracy")
    assert [response.text for response in held_out.responses] == ["late", "late", "early", "early"]
    assert held_out.scores["accuracy"].tolist() == [0, 1, 0, 0]


def test_selecting_the_best_of_many_random_settings_shows_no_gain():
    generator, in_first_fold = np.random.default_rng(0), np.arange(100) < 50
    searches = [[build_scored_responses(generator.random(100) < 0.5) for _ in range(20)] for _ in range(100)]
    held_out = [
        cross_validate(candidates, in_first_fold, "accuracy").scores["accuracy"].mean()
        for candidates in searches
    ]
    assert np.mean(held_out) == pytest.approx(0.5, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "expected"), [(0, {}), (2, {}), (40, {"sled": {"alpha": 0.5}})])
def test_a_setting_is_adopted_only_for_a_gain_on_held_out_questions(tiny_engine, gain, expected):
    def score_methods(eval_set, methods, share_forward_pass):
        counts = {method: 100 + gain * (getattr(method, "alpha", 0) == 0.5) for method in methods}
        return {method: build_scored_responses(np.arange(200) < count) for method, count in counts.items()}

    evaluator = SimpleNamespace(model=tiny_engine.model, score_methods=score_methods)
    result = search_hyperparameters(evaluator, build_stub_eval_set([""] * 200), ["sled"], "accuracy", {})
    assert result.adopted == expected


def test_related_questions_stay_in_one_fold():
    in_first_fold = split_into_folds(build_stub_eval_set([f"Page {n % 4}" for n in range(20)]))
    assert in_first_fold.sum() == 10
    assert all(len(set(in_first_fold[page::4])) == 1 for page in range(4))
    with pytest.raises(EvaluationError, match="can't be split into two folds"):
        split_into_folds(build_stub_eval_set(["One page"] * 20))


def build_results(name="mine", **gains):
    """Plain answers 100 of 200 questions correctly, and each method `gains[method]` more."""
    methods = {
        method: build_scored_responses(np.arange(200) < 100 + count)
        for method, count in ({"plain": 0} | gains).items()
    }
    return TaskResults(build_stub_eval_set([""] * 200, name), methods, "accuracy")


@pytest.mark.parametrize(
    ("held_out", "check", "expected_default", "expected_reason"),
    [
        ({"activation": 2, "sled": 4}, {}, "activation", "No method that could be the default gains"),
        ({"activation": 0, "sled": 20}, {}, "sled", "changes from activation to sled"),
        ({"sled": 6}, {}, "sled", "(95% interval)"),
        ({"activation": 0, "dola": 0, "ndad": 0, "sled": 6}, {}, "activation", "corrected for 4 comparisons"),
        (
            {"activation": 0, "sled": 20},
            {"sled": -20},
            "activation",
            "sled is significantly worse than plain",
        ),
        ({"activation": 0, "sled": 30, "dola": 20}, {"sled": -20}, "dola", "to dola"),
        ({"activation": 20, "sled": 22}, {}, "activation", "stays activation"),
        ({"activation": 20, "sled": 50}, {}, "sled", "to sled"),
        (
            {"activation": -20},
            {},
            "plain",
            "activation is significantly worse than plain in accuracy on mine",
        ),
        ({"activation": 20}, {"activation": -20}, "plain", "on other"),
    ],
)
def test_the_default_changes_only_for_a_significant_gain(held_out, check, expected_default, expected_reason):
    selected, reasons = select_default_method(
        "activation", list(held_out), build_results(**held_out), [build_results("other", **check)]
    )
    assert selected == expected_default
    assert expected_reason in " ".join(reasons)


@pytest.mark.parametrize("data_name", ["mine", "other"])
def test_a_gain_that_costs_another_metric_does_not_change_the_default(data_name):
    results = {"mine": build_results(sled=20), "other": build_results("other", sled=0)}
    for name, count in {"plain": 100, "sled": 80}.items():
        results[data_name].methods[name].scores["exact"] = 1.0 * (np.arange(200) < count)
    selected, reasons = select_default_method("activation", ["sled"], results["mine"], [results["other"]])
    assert selected == "activation"
    assert f"sled is significantly worse than plain in exact on {data_name}" in reasons[1]
