"""The formats of `--grounding-data`, and the synthetic examples."""

import json
import re

import pytest

from sharpserve.engine.text.documents import Document
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.grounding.examples import load_grounding_data, sample_examples
from sharpserve.evaluation.grounding.synthetic import JSON_TASK, build_synthetic_examples

ROW = {"context": "It opened in 1987.", "response": "It is blue."}
USER, ANSWER = {"role": "user", "content": "When?"}, {"role": "assistant", "content": "In 1987."}


@pytest.fixture
def load_rows(write_rows):
    return lambda *rows: load_grounding_data(write_rows("answers.jsonl", rows))


@pytest.mark.parametrize(
    ("fields", "is_supported", "ranges"),
    [
        ({"spans": []}, True, []),
        ({"spans": [[6, 10]], "hallucinated": True}, False, [(6, 10)]),
        ({"spans": [{"start": 6, "end": 10, "text": "blue"}]}, False, [(6, 10)]),
        ({"label": "supported"}, True, []),
        ({"label": "unsupported"}, False, None),
        ({"spans": [], "hallucinated": True}, False, None),
    ],
)
def test_labels(load_rows, fields, is_supported, ranges):
    [example] = load_rows(ROW | fields).examples
    assert (example.is_supported, example.unsupported_ranges) == (is_supported, ranges)


def test_the_sources_of_a_log_are_its_documents_or_else_the_messages(load_rows):
    developer = {"role": "developer", "content": [{"type": "text", "text": "It opened in 1987."}]}
    row = {"messages": [developer, USER, ANSWER, USER, ANSWER], "label": "supported"}
    documents = ["One.", {"id": "kb-7", "title": "Bridge", "text": "Two."}]
    first, second = load_rows(row, row | {"documents": documents}).examples
    assert [turn["role"] for turn in first.turns] == ["system", "user", "assistant", "user"]
    assert (first.response, first.source_texts) == ("In 1987.", ["It opened in 1987.", "When?", "When?"])
    assert second.documents == [Document("One."), Document("Two.", "Bridge")]
    assert second.source_texts == ["One.", "Bridge", "Two."]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW, "it needs `spans`, `label` or `hallucinated`"),
        (ROW | {"label": 1}, "label: Input should be 'supported' or 'unsupported'"),
        (ROW | {"spans": [[5, 12]]}, "`spans` must satisfy 0 <= start < end <= 11"),
        (ROW | {"spans": [[0, 2]], "label": "supported"}, "`spans`, `label` and `hallucinated` contradict"),
        ({"messages": [USER], "label": "supported"}, "it needs a `response`"),
        ({"messages": [ANSWER], "label": "supported"}, "it needs `context`, `documents` or `messages`"),
    ],
)
def test_an_invalid_row_is_reported_with_its_line(load_rows, row, message):
    with pytest.raises(EvaluationError, match=re.escape(f"answers.jsonl, line 2: {message}")):
        load_rows(ROW | {"spans": []}, row)


def test_a_higher_limit_only_adds_answers_and_keeps_a_source_together(load_rows):
    data = load_rows(*(ROW | {"spans": [], "source_id": index % 5} for index in range(15)))
    small, large = (sample_examples(data, limit, seed=0) for limit in (6, 9))
    assert small.examples == large.examples[:6]
    assert len({example.source_id for example in small.examples}) == 2
    assert "A sample of the 15 answers" in small.notes[0]


def test_synthetic_json_is_unsupported_where_the_source_lacks_the_value():
    examples = [example for example in build_synthetic_examples() if example.task == JSON_TASK]
    assert {example.is_supported for example in examples} == {True, False}
    for example in examples:
        wrong_values = [json.loads(example.response[start:end]) for start, end in example.unsupported_ranges]
        for value in json.loads(example.response).values():
            assert value is None or value in wrong_values or str(value) in " ".join(example.source_texts)
        assert None not in wrong_values
