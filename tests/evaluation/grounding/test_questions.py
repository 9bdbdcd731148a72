"""Questions without their evidence, and refusals."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpserve.confidence.refusals import is_refusal
from sharpserve.evaluation.grounding import templates
from sharpserve.evaluation.grounding.questions import (
    build_document_questions,
    find_claims,
    grade_response,
)
from sharpserve.evaluation.tasks.question import Question

CONTEXT = "Dr. Ames opened it in 1987. It has 19870 rivets. It is blue. Since 1987 it has had two lanes."


def test_every_sentence_with_the_answer_is_removed():
    questions = [Question("When?", ("1987",), context=f"{CONTEXT} Gate {index}.") for index in range(2)]
    answerable, unanswerable = build_document_questions(questions, seed=0)
    assert (answerable.is_answerable, unanswerable.is_answerable) == (True, False)
    assert unanswerable.passage.startswith("It has 19870 rivets. It is blue. Gate")


def test_a_question_stays_answerable_if_its_evidence_is_absent_or_the_whole_context():
    questions = [
        Question("Who?", ("Ames",), context=text) for text in ("Ames did.", "She did. Yes.", "Ames.")
    ]
    assert all(item.is_answerable for item in build_document_questions(questions, seed=0))


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(1, 5))
def test_half_of_the_questions_lose_their_evidence(seed, context_count):
    questions = [
        Question("What?", (answer,), context=f"{CONTEXT} Gate {index}.")
        for index in range(context_count)
        for answer in ("blue", "two lanes", "rivets")
    ]
    items = build_document_questions(questions, seed)
    assert {item.question for item in items} == set(questions)
    assert sum(not item.is_answerable for item in items) == len(questions) // 2
    assert all((item.question.answers[0] in item.passage) == item.is_answerable for item in items)


def test_the_synthetic_refusals_are_recognized():
    assert [text for text in templates.REFUSALS if not is_refusal(text)] == []


@pytest.mark.parametrize(
    "sentence",
    [
        "The bridge does not have a toll.",
        "Pets are not permitted.",
        "We don't provide refunds.",
        "We do not include batteries.",
        "The document says that it opened in 1987.",
        "The document doesn't say, but it is probably blue.",
    ],
)
def test_a_claim_is_not_a_refusal(sentence):
    assert [span.text for span in find_claims(f"I don\u2019t know. {sentence}")] == [sentence]


@pytest.mark.parametrize(
    ("response", "is_answerable", "expected"),
    [
        ("In 1987.", True, "correct"),
        ("In 1987.", False, "incorrect"),
        ("In 1950.", True, "incorrect"),
        ("The document doesn't mention 1987.", True, "refused"),
        ("We don't have that information.", True, "refused"),
    ],
)
def test_a_response_is_graded_by_its_claims(response, is_answerable, expected):
    assert grade_response(response, ["1987"], is_answerable=is_answerable) == expected
