"""`calibrate`'s step for confidence: it fits the detector, or evaluates the one that the model has."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sharpserve.confidence.answer_scores import build_confidence
from sharpserve.confidence.calibration import domain_prompts
from sharpserve.confidence.calibration.fitting import (
    MIN_EXAMPLES_PER_CLASS,
    DetectorFit,
    DomainStates,
    extract_features,
    fit_detector_weights,
    get_prompt_state,
)
from sharpserve.confidence.calibration.locator_fitting import fit_locator
from sharpserve.confidence.calibration.thresholds import find_threshold
from sharpserve.confidence.weights import FITTED_ON_PASSAGES_KEY
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.config import CalibrateConfig
from sharpserve.evaluation.detection.evaluate import (
    ScoredSample,
    build_detection_report,
    drop_hidden_states,
    score_samples,
)
from sharpserve.evaluation.detection.logs import Logs, find_system_prompt
from sharpserve.evaluation.detection.training_examples import (
    LabelledCandidates,
    TrainingData,
    build_eval_sets,
    locate_answers,
)
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.reporting.schema import DetectionReport
from sharpserve.evaluation.scoring.statistics import compute_paired_difference
from sharpserve.evaluation.tasks import registry, templates
from sharpserve.evaluation.tasks.eval_set import (
    DETECTOR,
    build_eval_set,
    encode_training_fingerprints,
    get_training_fingerprints,
)
from sharpserve.evaluation.tasks.loading import DataSet
from sharpserve.evaluation.tasks.question import Question, assign_cluster_ids
from sharpserve.evaluation.tasks.user_prompts import replace_template

_DOMAIN_MAX_TOKENS = 8  # Only the first scored token's state is needed. It can follow a JSON key.


@dataclass(frozen=True)
class CalibrationResult:
    conclusions: list[str] = field(default_factory=list)
    detection: list[DetectionReport] = field(default_factory=list)
    profile_tensors: dict[str, Tensor] = field(default_factory=dict)


def evaluate_existing_detector(
    evaluator: Evaluator, data: DataSet, config: CalibrateConfig
) -> CalibrationResult:
    """A detector that was fitted on thousands of answers is replaced only on request."""
    conclusion = "The model's confidence detector was kept. To fit a new one, give --detector-data."
    eval_set = build_eval_set(data, evaluator.prompt_builder, config, config.detector_limit or config.limit)
    excluded = get_training_fingerprints([DETECTOR], evaluator.model.info.profile_tensors)
    samples = score_samples(evaluator, eval_set, evaluator.model.detector)
    samples = [sample for sample in samples if not sample.trace.is_refusal]
    if not (samples := [sample for sample in samples if sample.question.fingerprint not in excluded]):
        return CalibrationResult([conclusion])
    report = build_detection_report(data.name, samples, ["Excludes the detector's training questions."])
    return CalibrationResult([conclusion, _recommend_threshold(samples, config.target_error)], [report])


def fit_detector_on_data(
    evaluator: Evaluator, data_sets: Sequence[DataSet], logs: Logs | None, config: CalibrateConfig
) -> CalibrationResult:
    data = TrainingData(evaluator, data_sets, logs, config)
    examples = [item._replace(traces=[drop_hidden_states(item.traces[0])]) for item in data]
    correct = {example.question.fingerprint for example in examples if example.is_correct[0]}
    incorrect = {example.question.fingerprint for example in examples if not example.is_correct[0]}
    if min(len(correct), len(incorrect)) < MIN_EXAMPLES_PER_CLASS:
        message = (
            f"The confidence detector can't be fitted: it needs {MIN_EXAMPLES_PER_CLASS} correct and "
            f"{MIN_EXAMPLES_PER_CLASS} incorrect answers to different questions, and there are "
            f"{len(correct)} and {len(incorrect)}. Use more questions, or other ones."
        )
        if config.detector_data or logs:
            raise EvaluationError(message)
        return CalibrationResult([message])

    has_passages = _has_passages(examples)
    if logs and not config.system_prompt:  # Otherwise it would mark every prompt that has it as in domain.
        config = config.model_copy(update={"system_prompt": find_system_prompt(logs)})
    fit = fit_detector(evaluator, data, collect_domain_states(evaluator, config, has_passages=has_passages))
    samples, samples_by_name = [], defaultdict(list)
    for example, score, is_in_domain in zip(examples, fit.scores, fit.is_in_domain, strict=True):
        [trace] = example.traces
        confidence = build_confidence(
            score, trace, is_prompt_in_domain=is_in_domain, allows_passage=has_passages
        )
        samples.append(ScoredSample(example.question, trace, example.is_correct[0], confidence))
        samples_by_name[example.data_name].append(samples[-1])
    fingerprints, answer_count = correct | incorrect, sum(len(example.is_correct) for example in examples)
    return CalibrationResult(
        [
            f"The detector was fitted on {answer_count:,} answers to {len(fingerprints):,} questions.",
            *data.notes,
            *_describe_rerank(examples, fit),
            _recommend_threshold(samples, config.target_error),
        ],
        [build_detection_report(*item, ["By cross-validation."]) for item in sorted(samples_by_name.items())],
        fit.weights.to_profile_tensors()
        | {FITTED_ON_PASSAGES_KEY: torch.tensor([has_passages])}
        | encode_training_fingerprints(DETECTOR, fingerprints),
    )


def fit_detector(
    evaluator: Evaluator, data: Iterable[LabelledCandidates], domain_states: DomainStates
) -> DetectorFit:
    """It iterates over `data` twice. With few reference answers, the model keeps any locator that it has."""
    answers = locate_answers(data)
    # A locator is sharper on its own training answers, which are all correct. That would leak their labels.
    halves = [[item for question, item in answers if _get_half(question) != half] for half in (0, 1)]
    locators = list(map(fit_locator, [*halves, halves[0] + halves[1]]))
    if any(locator is None for locator in locators):
        locators = [evaluator.model.detector.locator] * 3
    questions, features = [], []
    for example in data:
        questions.append(example.question)
        locator = locators[_get_half(example.question)]
        features.append(extract_features(example.traces, example.is_correct, locator))
    return fit_detector_weights(features, assign_cluster_ids(questions), domain_states, locators[-1])


def _get_half(question: Question) -> int:
    """From a bit of the fingerprint that neither the template nor the forking depends on."""
    return question.fingerprint >> 32 & 1


def collect_domain_states(
    evaluator: Evaluator, config: CalibrateConfig, *, has_passages: bool
) -> DomainStates:
    """Each prompt is asked alone, and in one of the ways that the training questions were."""
    config, builder = config.model_copy(update={"max_tokens": _DOMAIN_MAX_TOKENS}), evaluator.prompt_builder

    def collect_states(texts: Sequence[str]) -> Tensor:
        data = DataSet("Domain prompts", registry.QUESTIONS, [Question(text, ()) for text in texts])
        eval_sets = build_eval_sets(data, evaluator, config)
        if builder.has_chat_template:
            chat_set = build_eval_set(replace_template(data, templates.CHAT), builder, config, len(texts))
            eval_sets.append(evaluator.append_reasoning(chat_set))
        evaluator.trace_store.generate_missing(eval_sets)
        traces = (trace for item in eval_sets for [trace] in evaluator.trace_store.iter_candidates(item))
        return torch.cat([get_prompt_state(trace) for trace in traces if trace.token_stats])

    passage_prompts = () if has_passages else domain_prompts.PASSAGE_PROMPTS
    out_of_domain = [*domain_prompts.OUT_OF_DOMAIN_PROMPTS, *passage_prompts]
    return DomainStates(collect_states(domain_prompts.IN_DOMAIN_PROMPTS), collect_states(out_of_domain))


def _has_passages(examples: Sequence[LabelledCandidates]) -> bool:
    """A logged answer has no reference answers or `context`, so the lexical test decides for it."""
    logged = [example.traces[0].has_passage for example in examples if not example.question.answers]
    return any(example.question.context for example in examples) or 2 * sum(logged) > len(logged)


def _describe_rerank(examples: Sequence[LabelledCandidates], fit: DetectorFit) -> list[str]:
    lines = []
    if forked := [pair for pair in zip(examples, fit.rerank_gains, strict=True) if pair[0].was_forked]:
        base, gains = np.array([(example.is_correct[0], gain) for example, gain in forked], float).T
        cluster_ids = assign_cluster_ids([example.question for example, _ in forked])
        gain = compute_paired_difference(base + gains, base, cluster_ids)
        lines.append(
            f"By cross-validation on {len(forked):,} of them, rerank differs from plain by {gain} points."
        )
    if not fit.weights.max_fork_score:
        lines.append(
            "No gain from rerank was shown, so it returns plain's answer. More --detector-data may show one."
        )
    return lines


def _recommend_threshold(samples: Sequence[ScoredSample], target_error: float) -> str:
    scores = np.array([sample.confidence.score for sample in samples])
    is_correct = np.array([sample.is_correct for sample in samples])
    target = f"an error rate of at most {100 * target_error:g}%"
    if (threshold := find_threshold(target_error, scores, is_correct)) is None:
        return f"These questions support no min_confidence for {target}. Use more, or raise --target-error."
    retained = is_correct[scores >= threshold]
    return (
        f"For {target}, set min_confidence to {threshold:g}. Here that retains {len(retained):,} of "
        f"{len(scores):,} answers, and {1 - retained.mean():.1%} of those are incorrect."
    )
