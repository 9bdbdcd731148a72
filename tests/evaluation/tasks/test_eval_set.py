import pytest
from transformers import AutoTokenizer

from sharpserve.errors import EvaluationError
from sharpserve.evaluation.config import RunConfig
from sharpserve.evaluation.tasks.eval_set import (
    DETECTOR,
    build_eval_set,
    encode_training_fingerprints,
    get_training_fingerprints,
)
from sharpserve.evaluation.tasks.loading import DataSet
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.registry import TASKS
from sharpserve.evaluation.tasks.templates import PromptBuilder
from tests.support.tiny_models import SMOLLM


@pytest.mark.slow
def test_the_sample_is_seeded_grows_with_the_limit_and_reports_exclusions():
    builder = PromptBuilder(AutoTokenizer.from_pretrained(SMOLLM), 400)
    questions = [Question(f"Question {number}?", ("x",)) for number in range(30)]
    data = DataSet("mine", TASKS["questions"], [*questions, Question("word " * 400, ("x",))])
    smaller, larger = (build_eval_set(data, builder, RunConfig(), limit).questions for limit in (5, 10))
    assert smaller == larger[:5] != build_eval_set(data, builder, RunConfig(seed=1), 5).questions

    remaining = build_eval_set(data, builder, RunConfig(), 100, {question.fingerprint for question in larger})
    assert set(remaining.questions) == set(questions) - set(larger)
    assert sorted(remaining.notes) == [
        "Excluded: 1 too long for a context of 400 tokens.",
        "Excluded: 10 used for tuning or fitting.",
    ]
    with pytest.raises(EvaluationError, match=r"mine has no usable question. Excluded: 31 too long"):
        build_eval_set(data, builder, RunConfig(max_tokens=399), 100)


def test_training_fingerprints_keep_the_format_of_released_profiles():
    fingerprints = {
        Question(text, ()).fingerprint for text in ("Who wrote Emma?", "who wrote emma", "Zürich 2?")
    }
    tensors = encode_training_fingerprints("sled", fingerprints) | encode_training_fingerprints(DETECTOR, [7])
    assert {key: tensor.tolist() for key, tensor in tensors.items()} == {
        "questions_seen_by_sled": [-7448083373379118188, 282376781566474088],
        "questions_seen_by_detector": [7],
    }
    assert get_training_fingerprints(["sled", "dola"], tensors) == fingerprints
