"""Measures the confidence detector and its baselines on plain decoding's responses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from sharpserve.confidence.answer_scores import Confidence, Detector
from sharpserve.confidence.calibration.metrics import CONFIDENCE_SCORE_NAME, measure_detectors
from sharpserve.confidence.trace import GenerationTrace
from sharpserve.evaluation.detection.baselines import FREE_BASELINES, compute_expensive_baselines
from sharpserve.evaluation.detection.logs import Logs, iter_logged_traces
from sharpserve.evaluation.evaluator import Evaluator
from sharpserve.evaluation.reporting.schema import DetectionReport
from sharpserve.evaluation.tasks.eval_set import DETECTOR, EvalSet, get_training_fingerprints
from sharpserve.evaluation.tasks.question import Question, assign_cluster_ids


class ScoredSample(NamedTuple):
    question: Question
    trace: GenerationTrace
    is_correct: bool
    confidence: Confidence


def drop_hidden_states(trace: GenerationTrace) -> GenerationTrace:
    """Those of a whole evaluation set could exhaust memory."""
    return replace(trace, hidden_states=torch.empty(0))


def score_samples(evaluator: Evaluator, eval_set: EvalSet, detector: Detector) -> list[ScoredSample]:
    traces, confidences = [], []
    for [trace] in evaluator.trace_store.iter_candidates(evaluator.append_reasoning(eval_set)):
        traces.append(drop_hidden_states(trace))
        confidences.append(detector.predict_confidence(trace))
    is_correct = evaluator.check_answers(eval_set, [trace.text for trace in traces])
    return list(map(ScoredSample, eval_set.questions, traces, is_correct, confidences))


def build_detection_report(
    data_name: str,
    samples: Sequence[ScoredSample],
    notes: Sequence[str] = (),
    extra_baselines: Mapping[str, list[float]] = {},
) -> DetectionReport:
    """A refusal is neither correct nor incorrect, so it is left out."""
    indices = [index for index, sample in enumerate(samples) if not sample.trace.is_refusal]
    if refusal_count := len(samples) - len(indices):
        notes = [*notes, f"Excluded: {refusal_count:,} that decline to answer."]
    samples = [samples[index] for index in indices]
    scores = {
        CONFIDENCE_SCORE_NAME: [sample.confidence.score for sample in samples],
        **{name: [score(sample.trace) for sample in samples] for name, score in FREE_BASELINES.items()},
        **{name: [values[index] for index in indices] for name, values in extra_baselines.items()},
    }
    is_correct = np.array([sample.is_correct for sample in samples], bool)
    cluster_ids = assign_cluster_ids([sample.question for sample in samples])
    detectors = measure_detectors(scores, is_correct, cluster_ids) if samples else []
    return DetectionReport(
        data=data_name,
        answers=len(samples),
        right=is_correct.sum(),
        calibrated=sum(sample.confidence.calibrated for sample in samples),
        notes=list(notes) if detectors else [*notes, "Detection needs both correct and incorrect answers."],
        detectors=detectors,
    )


def evaluate_detection(
    evaluator: Evaluator, eval_set: EvalSet, *, include_expensive: bool
) -> DetectionReport:
    detector = evaluator.model.detector
    samples = score_samples(evaluator, eval_set, detector)
    traces = [sample.trace for sample in samples]
    baselines = compute_expensive_baselines(evaluator, eval_set, traces) if include_expensive else {}
    return build_detection_report(eval_set.name, samples, _describe_detector(detector), baselines)


def evaluate_logs(evaluator: Evaluator, logs: Logs, limit: int) -> DetectionReport:
    detector = evaluator.model.detector
    notes = _describe_detector(detector)
    excluded = get_training_fingerprints([DETECTOR], evaluator.model.info.profile_tensors)
    samples = [
        ScoredSample(
            answer.question, drop_hidden_states(trace), answer.is_correct, detector.predict_confidence(trace)
        )
        for answer, trace in iter_logged_traces(evaluator, logs, limit, notes, excluded)
    ]
    return build_detection_report(logs.name, samples, notes)


def _describe_detector(detector: Detector) -> list[str]:
    return [] if detector.is_fitted else ["No detector is fitted: see `sharpserve calibrate`."]
