"""A report's JSON. Field names and literal values are a published interface, so they must not change."""

from typing import Any, Literal

from pydantic import BaseModel

from sharpserve.confidence.calibration.metrics import DetectorResult, Estimate
from sharpserve.evaluation.scoring.statistics import Difference

Command = Literal["eval", "calibrate"]


class Comparison(BaseModel):
    difference: Difference
    verdict: Literal["better", "worse", "unclear"]
    fixed: int  # The number of questions on which the method improves on plain.
    broken: int  # The number on which it regresses.


class MetricResult(BaseModel):
    score: float
    versus_plain: Comparison | None


class Change(BaseModel):
    outcome: Literal["fixed", "broken", "same grade"]
    question: str
    expected: list[str]
    plain: str
    answer: str


class MethodResult(BaseModel):
    name: str
    settings: dict[str, Any]
    metrics: dict[str, MetricResult]
    mean_tokens: float | None  # None in a multiple-choice task.
    seconds_per_question: float | None
    changes: list[Change]


class TaskReport(BaseModel):
    data: str
    task: str
    questions: int
    metrics: list[str]  # The primary metric is the first.
    max_tokens: int | None
    repetition_penalty: float
    notes: list[str]
    methods: list[MethodResult]


class DetectionReport(BaseModel):
    data: str
    answers: int
    right: int  # The number of correct answers.
    calibrated: int  # The number of scores that are flagged as calibrated.
    notes: list[str]
    detectors: list[DetectorResult]  # Empty unless there are both correct and incorrect answers.


class GroundingResult(BaseModel):
    name: str  # "answers" or "spans", and the task if it covers only one.
    count: int
    unsupported: int
    auroc: Estimate
    f1: Estimate  # Of the unsupported class, at the detector's threshold.
    calibration_error: Estimate


class GroundedSpan(BaseModel):
    text: str
    score: float
    supported: bool | None  # The label. None if only the answer has one.


class GroundedAnswer(BaseModel):
    line: int  # In the data file, or 0.
    question: str  # The end of the last message before the answer.
    score: float
    supported: bool
    spans: list[GroundedSpan]


class GroundingReport(BaseModel):
    data: str
    answers: int
    sources: int
    calibrated: int  # The number of answers whose score is flagged as calibrated.
    span_threshold: float
    answer_threshold: float
    notes: list[str]
    results: list[GroundingResult]
    worst_answers: list[GroundedAnswer]  # Those whose score is furthest from their label.


class Report(BaseModel):
    command: Command
    model: str
    fingerprint: str
    setup: str
    sections: list[TaskReport]
    detection: list[DetectionReport]
    grounding: GroundingReport | None = None
    conclusions: list[str]
