import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.evaluation.scoring import metrics
from sharpserve.evaluation.tasks.question import ModelResponse, Question


def score_text(metric_function, response, *answers):
    return metric_function.compute(Question("?", answers), ModelResponse(response))


@pytest.mark.parametrize(
    ("response", "answers", "expected"),
    [
        ("The Danube.", ["danube"], (1, 1, 1)),
        ("It is the river Danube", ["Rhine", "Danube"], (1, 0, 0.4)),
        ("Lovelace", ["Ada Lovelace"], (0, 0, 2 / 3)),
        ("Romeo", ["Rome"], (0, 0, 0)),
        ("O\u2019Neill", ["O'Neill"], (1, 1, 1)),
        ("", ["A"], (0, 0, 0)),
        ("a", ["A"], (1, 1, 1)),
        ("首都是北京", ["北京"], (1, 0, 4 / 7)),
    ],
)
def test_contained_exact_match_and_f1(response, answers, expected):
    assert score_text(metrics.TEXT, response, *answers) == pytest.approx(expected)


@pytest.mark.parametrize("metric_function", [metrics.TEXT, metrics.PUBLISHED_TEXT])
@pytest.mark.parametrize(
    "pair",
    [
        "15|1.5", "40|-40", "40|\u221240", "$40|-$40", "12|1/2", "2|1/2", "5|.5", "15|1,5",
        "330|3:30", "3|3:30", "1.2.3|12.3", "1/12/2020|11/2/2020", "1020|10-20", "1990|1990s", "7|007",
        "$5|€5", "5%|$5", "1.5kg|15kg", "GPT-3.5|GPT-35", "x > 5|x < 5", "C#|C++", "C|C++", "F|F♯", "B|B♭",
        "A+|A-", "O|O-", "vitamin C|vitamin A", "Plan B|plan a", "E minor|A minor", "B, a dog|A", "A dog|A",
        "काम|कम", "102|10²", "11/2|1½",
    ],
)  # fmt: skip
def test_answers_that_differ_in_meaning_are_incorrect(metric_function, pair):
    response, answer = pair.split("|")
    assert not score_text(metric_function, response, answer)[0]
    assert not score_text(metrics.TEXT, answer, response)[1]


@pytest.mark.parametrize(
    "pair",
    [
        "1250.50|1250.5", "$1,250.50|1250.5", "1,000|1000", "12.0|12", ".5|0.50", "1/2|0.5", "1½|1.5",
        "\u221240|-40", "-40°|-40", "50 %|50%", "1.50kg|1.5 kg", "10\u201320|10-20", "1990's|1990s",
        "F♯|F#", "Vitamin A.|vitamin a", "(A)|a", "A city|the city", "U.S.A.|USA", "COVID-19|covid19",
        "July 4,1776|July 4, 1776", "1e3|1000", "**C++**.|c++",
    ],
)  # fmt: skip
def test_other_spellings_of_an_answer_are_correct(pair):
    first, second = pair.split("|")
    assert score_text(metrics.TEXT, first, second) == score_text(metrics.TEXT, second, first) == (1, 1, 1)


def test_published_tasks_keep_squads_normalization_under_its_names():
    scores = dict(
        zip(metrics.PUBLISHED_TEXT.names, score_text(metrics.PUBLISHED_TEXT, "15", "1.5"), strict=True)
    )
    assert scores == {"contained": 0, "exact_match": 1, "f1": 1, "squad_contained": 1}


@pytest.mark.slow
@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(), st.text().filter(str.strip))
def test_an_exact_match_is_contained_and_has_full_f1(response, answer):
    contained, exact, f1 = score_text(metrics.TEXT, response, answer)
    assert exact <= contained
    assert exact <= f1 <= 1
    assert score_text(metrics.TEXT, answer, answer) == (1, 1, 1)


@pytest.mark.parametrize(
    ("response", "answer", "is_correct"),
    [
        ("3 * 400 = 1200. The answer is $1,200.00 for 3 days.", "1200", True),
        ("The answer is 4. No, the answer is 5.", "2 + 3 = 5\n#### 5", True),
        ("So she has 9-4", "4", True),
        ("The answer is -4.", "4", False),
        ("The answer is \u22124.", "4", False),
        ("The answer is -$4.", "-4", True),
        ("The answer is 1/2.", "1", False),
        ("The answer is .5.", "1/2", True),
        (r"The answer is \boxed{\frac{3}{4}}", "0.75", True),
        ("5 + 2 = 7. The answer is", "7", False),
        ("I can't say.", "many", False),
    ],
)
def test_a_math_solution_is_scored_by_its_final_answer(response, answer, is_correct):
    assert score_text(metrics.NUMBER, response, answer) == (is_correct,)


def test_a_yes_or_no_response_is_scored_by_its_final_answer():
    assert score_text(metrics.YES_NO, "No cork sinks. The answer is Yes, no doubt.", "TRUE") == (True,)
    assert score_text(metrics.YES_NO, "Nobody knows, not now.", "no") == (False,)


@pytest.mark.parametrize("offset", [0, -5000])
def test_multiple_choice_handles_scores_whose_exponentials_underflow(offset):
    question = Question("?", ("best", "true"), ("false", "worse"))
    response = ModelResponse(scores=[math.log(p) + offset for p in (0.2, 0.4, 0.3, 0.1)])
    assert metrics.CHOICES.compute(question, response) == pytest.approx((0, 0.6, 0.5))
    assert metrics.BEST_CHOICE.compute(question, response) == (False,)
