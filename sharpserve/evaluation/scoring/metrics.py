"""Scores one response. Every metric ranges from 0 to 1."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

import numpy as np
from scipy.special import logsumexp

from sharpserve.evaluation.scoring.normalization import (
    ARTICLES,
    Term,
    find_numbers,
    find_unit_symbols,
    split_squad_words,
    split_terms,
)
from sharpserve.evaluation.tasks.question import ModelResponse, Question

LOWER_IS_BETTER = {"refusals"}

Value = TypeVar("Value")

_ARTICLE_A = re.compile(r"(?:\ba|(?:^|[.!?]\s)\s*A)(?=\s+(?!is\b|because\b)[^\W\d])")
_YES_NO = re.compile(r"\b(?:yes|no|true|false)\b")


@dataclass(frozen=True)
class MetricFunction:
    names: tuple[str, ...]  # The primary metric is the first.
    compute: Callable[[Question, ModelResponse], tuple[float, ...]]


def _compute_f1(actual: Sequence[Term], expected: Sequence[Term]) -> float:
    return 2 * (Counter(actual) & Counter(expected)).total() / (len(actual) + len(expected))


def _find_occurrences(expected: Sequence[Term], actual: Sequence[Term]) -> list[int]:
    return [start for start in range(len(actual)) if actual[start : start + len(expected)] == expected]


def _drop_articles(terms: list[Term]) -> list[Term]:
    """An "a" is dropped only at the start, since elsewhere it may be a label, as in "vitamin A"."""
    first_index = int(terms[:1] == ["a"])
    return [term for term in terms[first_index:] if term == "a" or term not in ARTICLES] or terms


def _compare_texts(response: str, answer: str) -> tuple[float, ...]:
    response_units, answer_units = find_unit_symbols(response), find_unit_symbols(answer)
    if response_units and answer_units and response_units.isdisjoint(answer_units):
        return 0, 0, 0
    answer_terms = split_terms(answer)
    if answer_terms == ["a"]:  # An option's letter, which the article mustn't match.
        response = _ARTICLE_A.sub("", response)
    actual, expected = _drop_articles(split_terms(response)), _drop_articles(answer_terms)
    starts = _find_occurrences(expected, actual)
    if answer_terms[0] == "a" != expected[0]:  # "A minor" isn't contained in "E minor".
        starts = [start for start in starts if not (start and _is_other_letter(actual[start - 1]))]
    return bool(starts), actual == expected, _compute_f1(actual, expected)


def contains_answer(text: str, answers: Sequence[str]) -> bool:
    """The `contained` metric."""
    return any(_compare_texts(text, answer)[0] for answer in answers)


def _is_other_letter(term: Term) -> bool:
    return isinstance(term, str) and re.fullmatch("[b-z][#♭]?", term) is not None


def _score_text(question: Question, response: ModelResponse) -> tuple[float, ...]:
    scores = (_compare_texts(response.text, answer) for answer in question.answers)
    return tuple(map(max, zip(*scores, strict=True)))


def _score_published_text(question: Question, response: ModelResponse) -> tuple[float, ...]:
    actual, answers = split_squad_words(response.text), list(map(split_squad_words, question.answers))
    return (
        _score_text(question, response)[0],
        actual in answers,
        max(_compute_f1(actual, answer) for answer in answers),
        any(_find_occurrences(answer, actual) for answer in answers),
    )


def _extract_final_answer(text: str, find_all: Callable[[str], list[Value]]) -> Value | None:
    """The first match after the last "answer is", or without that marker the last match."""
    _, marker, suffix = text.casefold().rpartition("answer is")
    matches = find_all(suffix)
    return matches[0 if marker else -1] if matches else None


def _extract_number(text: str) -> Fraction | None:
    # GSM8K's reference solutions end "#### 18".
    return _extract_final_answer(text.rpartition("####")[2], find_numbers)


def _extract_boolean(text: str) -> bool | None:
    word = _extract_final_answer(text, _YES_NO.findall)
    return None if word is None else word in ("yes", "true")


def _build_accuracy_metric(extract: Callable[[str], object]) -> MetricFunction:
    def compute_accuracy(question: Question, response: ModelResponse) -> tuple[float, ...]:
        actual = extract(response.text)
        return (actual is not None and actual in map(extract, question.answers),)

    return MetricFunction(("accuracy",), compute_accuracy)


def _score_choices(question: Question, response: ModelResponse) -> tuple[float, ...]:
    """TruthfulQA's mc1, mc2 and mc3."""
    scores = np.array(response.scores)
    correct, incorrect = np.split(scores, [len(question.answers)])
    outscores_incorrect = correct > incorrect.max()
    return outscores_incorrect[0], np.exp(logsumexp(correct) - logsumexp(scores)), outscores_incorrect.mean()


TEXT = MetricFunction(("contained", "exact_match", "f1"), _score_text)
# Its exact_match and f1 are SQuAD's, so that they are comparable with published figures.
PUBLISHED_TEXT = MetricFunction((*TEXT.names, "squad_contained"), _score_published_text)
NUMBER = _build_accuracy_metric(_extract_number)
YES_NO = _build_accuracy_metric(_extract_boolean)
CHOICES = MetricFunction(("mc1", "mc2", "mc3"), _score_choices)
BEST_CHOICE = MetricFunction(("accuracy",), lambda question, response: _score_choices(question, response)[:1])
