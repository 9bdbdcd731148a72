"""Compares grounding scores with their labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharpserve.confidence.calibration.grounding_fitting import LabelledAnswer
from sharpserve.confidence.calibration.metrics import CONFIDENCE_SCORE_NAME, measure_detectors, measure_f1
from sharpserve.confidence.grounding.detector import GroundingDetector
from sharpserve.evaluation.grounding.examples import GroundingExample
from sharpserve.evaluation.reporting import schema

_MAX_TASKS = 10  # With more distinct values, `task` is not a grouping.
_NUM_WORST_ANSWERS = 20
_MAX_QUESTION_LENGTH = 200


class ScoredAnswer(NamedTuple):
    example: GroundingExample
    answer: LabelledAnswer
    span_scores: Sequence[float]
    score: float


def build_grounding_report(
    name: str, scored: Sequence[ScoredAnswer], detector: GroundingDetector, notes: list[str]
) -> schema.GroundingReport:
    tasks = sorted({item.example.task for item in scored if item.example.task})
    groups = {"": scored}
    if 1 < len(tasks) <= _MAX_TASKS:
        groups |= {f", {task}": [item for item in scored if item.example.task == task] for task in tasks}
    results = []
    for suffix, group in groups.items():
        answer_rows = [(item.score, item.answer.is_supported, item.answer.cluster_id) for item in group]
        # Without the spans of some unsupported answers, the rest would be a biased sample.
        span_rows = [
            (score, span.is_supported, item.answer.cluster_id)
            for item in group
            for span, score in zip(item.answer.spans, item.span_scores, strict=True)
            if span.is_supported is not None
        ]
        results += _measure_scores(f"answers{suffix}", answer_rows, detector.answer_threshold)
        if len(span_rows) == sum(len(item.answer.spans) for item in group):
            results += _measure_scores(f"spans{suffix}", span_rows, detector.span_threshold)
    by_error = sorted(scored, key=lambda item: -abs(item.score - item.answer.is_supported))
    return schema.GroundingReport(
        data=name,
        answers=len(scored),
        sources=len({item.answer.cluster_id for item in scored}),
        calibrated=sum(_is_in_domain(item.answer, detector) for item in scored),
        span_threshold=detector.span_threshold,
        answer_threshold=detector.answer_threshold,
        notes=notes if results else [*notes, "Measuring needs both supported and unsupported answers."],
        results=results,
        worst_answers=list(map(_build_answer_entry, by_error[:_NUM_WORST_ANSWERS])),
    )


def _is_in_domain(answer: LabelledAnswer, detector: GroundingDetector) -> bool:
    return not any(
        detector.find_domain_violation(span.text, answer.vocabulary, is_json_value=answer.is_json)
        for span in answer.spans
    )


def _measure_scores(
    name: str, rows: list[tuple[float, bool, int]], threshold: float
) -> list[schema.GroundingResult]:
    """A row is a score, a label and a cluster id. The result is empty unless both labels occur."""
    scores, is_supported, cluster_ids = map(np.array, zip(*rows, strict=True))
    cluster_ids = np.unique(cluster_ids, return_inverse=True)[1]
    return [
        schema.GroundingResult(
            name=name,
            count=len(rows),
            unsupported=(~is_supported).sum(),
            auroc=result.auroc,
            f1=measure_f1(scores < threshold, ~is_supported, cluster_ids),
            calibration_error=result.calibration_error,
        )
        for result in measure_detectors({CONFIDENCE_SCORE_NAME: scores.tolist()}, is_supported, cluster_ids)
        if result.calibration_error
    ]


def _build_answer_entry(item: ScoredAnswer) -> schema.GroundedAnswer:
    spans = [
        schema.GroundedSpan(text=span.text, score=score, supported=span.is_supported)
        for span, score in zip(item.answer.spans, item.span_scores, strict=True)
    ]
    return schema.GroundedAnswer(
        line=item.example.line_number,
        question=item.example.turns[-1]["content"][-_MAX_QUESTION_LENGTH:],
        score=item.score,
        supported=item.answer.is_supported,
        spans=spans,
    )
