"""The grounding steps of `calibrate` and `eval`.

Each has two stages: `load_*` needs no model, so that unusable data is rejected before any slow work.
"""

import math
import random
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sharpserve.confidence.calibration.fitting import MIN_EXAMPLES_PER_CLASS, NUM_FOLDS
from sharpserve.confidence.calibration.grounding_fitting import (
    LabelledAnswer,
    fit_grounding_weights,
    has_both_classes,
)
from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.confidence.grounding.features import SpanToken
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.config import CalibrateConfig, EvalConfig, RunConfig
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.grounding.contrast_pairs import EXAMPLES_PER_PASSAGE, build_contrast_examples
from sharpserve.evaluation.grounding.conversations import Conversation
from sharpserve.evaluation.grounding.examples import (
    GroundingData,
    GroundingExample,
    load_grounding_data,
    sample_examples,
)
from sharpserve.evaluation.grounding.labelled_answers import build_labelled_answers
from sharpserve.evaluation.grounding.own_answers import generate_own_answers, load_questions
from sharpserve.evaluation.grounding.passages import load_passages
from sharpserve.evaluation.grounding.ragtruth import RAGTRUTH, download_ragtruth
from sharpserve.evaluation.grounding.report import ScoredAnswer, build_grounding_report
from sharpserve.evaluation.grounding.synthetic import build_synthetic_examples
from sharpserve.evaluation.reporting.schema import GroundingReport
from sharpserve.evaluation.tasks.eval_set import (
    GROUNDING,
    encode_training_fingerprints,
    get_training_fingerprints,
)
from sharpserve.evaluation.tasks.loading import DataSet

_SYNTHETIC_SPEC = "synthetic"
_SYNTHETIC_NOTE = (
    "Real answers are harder than these constructed ones. Scores are therefore not flagged as calibrated, "
    "and meet no min_confidence. For that, fit on labelled answers."
)
_MIN_PASSAGES = 10
_MAX_PARAPHRASE_TOKENS = 80


class Passages(NamedTuple):
    texts: list[str]
    notes: list[str]


class GroundingCalibration(NamedTuple):
    profile_tensors: dict[str, Tensor]
    report: GroundingReport


def load_training_data(config: CalibrateConfig) -> GroundingData | Passages | None:
    if config.grounding_documents:
        if config.grounding_data:
            raise EvaluationError("Give --grounding-data or --grounding-documents, and not both.")
        return _sample_passages(load_passages(config.grounding_documents), config)
    if not config.grounding_data:
        return None
    if config.grounding_data == _SYNTHETIC_SPEC:
        examples = build_synthetic_examples()
        return GroundingData(_SYNTHETIC_SPEC, examples, (_SYNTHETIC_NOTE,), is_synthetic=True)
    data = _load_labelled_data(config.grounding_data).exclude_examples(
        lambda example: example.split == "test", "in the test split"
    )
    data = sample_examples(data, config.grounding_limit, config.seed)
    _check_training_data(data)
    return data


def load_test_data(config: EvalConfig) -> GroundingData | DataSet | None:
    if config.grounding_questions:
        if config.grounding_data:
            raise EvaluationError("Give --grounding-data or --grounding-questions, and not both.")
        return load_questions(config.grounding_questions)
    return _load_labelled_data(config.grounding_data) if config.grounding_data else None


def fit_grounding(
    evaluator: Evaluator, source: GroundingData | Passages, config: CalibrateConfig
) -> GroundingCalibration:
    data = _build_contrast_data(evaluator, source, config) if isinstance(source, Passages) else source
    data, answers = _load_answers(evaluator, data, config)
    _check_training_data(data)
    synthetic_examples = [] if config.grounding_data == _SYNTHETIC_SPEC else build_synthetic_examples()
    _, synthetic_answers = build_labelled_answers(
        evaluator.create_state_store(), synthetic_examples, "synthetic"
    )
    fit = fit_grounding_weights(answers, synthetic_answers, is_representative=not data.is_synthetic)
    fingerprints = {value for example in data.examples for value in example.fingerprints}
    tensors = fit.weights.to_profile_tensors() | encode_training_fingerprints(GROUNDING, fingerprints)
    span_scores = [scores.tolist() for scores in fit.span_scores]
    scored = list(map(ScoredAnswer, data.examples, answers, span_scores, fit.answer_scores.tolist()))
    note = f"Cross-validated in {NUM_FOLDS} folds by source. The thresholds maximize F1 on these scores."
    detector = GroundingDetector(evaluator.model.info.num_layers, tensors)
    return GroundingCalibration(
        tensors, build_grounding_report(data.name, scored, detector, [note, *data.notes])
    )


def evaluate_grounding(
    evaluator: Evaluator, data: GroundingData | DataSet, config: EvalConfig
) -> GroundingReport:
    data, scored = score_test_data(evaluator, data, config)
    return build_grounding_report(data.name, scored, evaluator.model.grounding_detector, list(data.notes))


def score_test_data(
    evaluator: Evaluator, data: GroundingData | DataSet, config: EvalConfig
) -> tuple[GroundingData, list[ScoredAnswer]]:
    detector = evaluator.model.grounding_detector
    if not detector.is_fitted:
        raise EvaluationError("This model has no grounding detector. Run `sharpserve calibrate MODEL` first.")
    if isinstance(data, DataSet):
        data = generate_own_answers(evaluator.create_response_generator(), data, config)
    if any(example.split == "test" for example in data.examples):
        data = data.exclude_examples(lambda example: example.split != "test", "outside the test split")
    fitted = get_training_fingerprints([GROUNDING], evaluator.model.info.profile_tensors)
    data = data.exclude_examples(lambda example: example.fingerprints.answer in fitted, "used for fitting")
    data, answers = _load_answers(
        evaluator, sample_examples(data, config.grounding_limit, config.seed), config
    )
    if count := sum(example.fingerprints.sources in fitted for example in data.examples):
        note = f"{count:,} answers have sources that were used for fitting, which can inflate results."
        data = replace(data, notes=(*data.notes, note))
    return data, [_score_answer(detector, *pair) for pair in zip(data.examples, answers, strict=True)]


def _load_labelled_data(spec: str) -> GroundingData:
    return download_ragtruth() if spec == RAGTRUTH else load_grounding_data(spec)


def _sample_passages(texts: list[str], config: RunConfig) -> Passages:
    if len(texts) < _MIN_PASSAGES:
        raise EvaluationError(
            f"--grounding-documents needs {_MIN_PASSAGES} passages of a few sentences each, and has "
            f"{len(texts)}. Add documents, or use --grounding-data synthetic."
        )
    count = min(len(texts), math.ceil(config.grounding_limit / EXAMPLES_PER_PASSAGE))
    note = f"From {count:,} of {len(texts):,} passages, with seed {config.seed}: see --grounding-limit."
    return Passages(random.Random(config.seed).sample(texts, len(texts))[:count], [note])


def _build_contrast_data(evaluator: Evaluator, passages: Passages, config: RunConfig) -> GroundingData:
    generator = evaluator.create_response_generator()

    def generate_texts(requests: list[str]) -> list[str]:
        conversations = [Conversation([{"role": "user", "content": request}], []) for request in requests]
        return generator.generate_texts(conversations, _MAX_PARAPHRASE_TOKENS, "Paraphrasing")

    examples = build_contrast_examples(passages.texts, generate_texts, config.seed)
    data = GroundingData("--grounding-documents", examples, (*passages.notes,), is_synthetic=True)
    _check_training_data(data)
    return replace(data, name="documents", notes=(*data.notes, _SYNTHETIC_NOTE))


def _load_answers(
    evaluator: Evaluator, data: GroundingData, config: RunConfig
) -> tuple[GroundingData, list[LabelledAnswer]]:
    """The returned examples lack `system_prompt`, so their fingerprints don't depend on it."""
    originals = {example.add_system_prompt(config.system_prompt): example for example in data.examples}
    examples, answers = build_labelled_answers(evaluator.create_state_store(), list(originals), data.name)
    usable = {originals[example] for example in examples}
    reason = f"with no span, or too long for a context of {evaluator.model.max_model_len} tokens"
    return data.exclude_examples(lambda example: example not in usable, reason), answers


def _check_training_data(data: GroundingData) -> None:
    source_count = len({example.cluster_key for example in data.examples})
    if source_count < NUM_FOLDS:
        raise EvaluationError(
            f"A grounding fit needs {NUM_FOLDS} different sources or values of `source_id` for "
            f"cross-validation, and {data.name} has {source_count}."
        )
    if not any(has_both_classes(data.examples, is_json=is_json) for is_json in (False, True)):
        supported_count = sum(example.is_supported for example in data.examples)
        raise EvaluationError(
            f"A grounding fit needs {MIN_EXAMPLES_PER_CLASS} supported and {MIN_EXAMPLES_PER_CLASS} "
            f"unsupported answers of one format, prose or JSON. {data.name} has {supported_count} and "
            f"{len(data.examples) - supported_count}."
        )


def _score_answer(
    detector: GroundingDetector, example: GroundingExample, answer: LabelledAnswer
) -> ScoredAnswer:
    """Through the calls that the server makes."""
    projections = detector.project_hidden_states(torch.from_numpy(answer.load_states())).tolist()
    confidences = [
        detector.score_span(
            span.text,
            list(map(SpanToken, span.token_texts, map(tuple, projections[span.token_slice]))),
            answer.vocabulary,
            is_json_value=answer.is_json,
        )
        for span in answer.spans
    ]
    span_scores = [confidence.score for confidence in confidences]
    return ScoredAnswer(example, answer, span_scores, detector.score_answer(confidences).score)
