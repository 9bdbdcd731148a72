"""Formats a report's table cells, which the HTML page uses too, and prints them to a terminal."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sharpserve.confidence.calibration.metrics import TARGET_RECALL, DetectorResult, Estimate
from sharpserve.errors import escape_control_characters
from sharpserve.evaluation.reporting.schema import (
    Comparison,
    DetectionReport,
    GroundingReport,
    GroundingResult,
    Report,
    TaskReport,
)

LEGEND = (
    "Scores are in percent. A difference is from plain on the same questions, with its paired 95% interval: "
    "where that includes zero, the data shows neither a gain nor a loss."
)
DETECTION_HEADINGS = ("AUROC", "errors rejected", "calibration error")
DETECTION_LEGEND = (
    "Errors rejected is the percentage of incorrect answers below the threshold that retains "
    f"{TARGET_RECALL:.0%} of the correct ones. Brackets hold 95% bootstrap intervals."
)
GROUNDING_HEADINGS = ("unsupported", "AUROC", "F1", "calibration error")

_COLORS = {"better": "green", "worse": "red", "unclear": ""}


class MetricRow(NamedTuple):
    method_name: str
    cells: list[str]
    comparison: Comparison | None


def format_task_title(section: TaskReport) -> str:
    return f"{section.data}: {section.questions:,} questions, as {section.task}"


def format_detection_title(detection: DetectionReport) -> str:
    return (
        f"Detection on {detection.data}: {detection.answers:,} answers, "
        f"{detection.right:,} correct, {detection.calibrated:,} with a calibrated score"
    )


def format_grounding_title(grounding: GroundingReport) -> str:
    return (
        f"Grounding on {grounding.data}: {grounding.answers:,} answers to {grounding.sources:,} sources, "
        f"{grounding.calibrated:,} with a calibrated score"
    )


def format_grounding_legend(grounding: GroundingReport) -> str:
    return (
        f"For F1, an answer is flagged below {grounding.answer_threshold:.2f} (use that as min_confidence), "
        f"and a span below {grounding.span_threshold:.2f}. Brackets hold 95% intervals, by source."
    )


def format_grounding_cells(result: GroundingResult) -> list[str]:
    return [
        f"{result.unsupported:,}/{result.count:,}",
        *(
            _format_estimate(estimate, 1, 2)
            for estimate in (result.auroc, result.f1, result.calibration_error)
        ),
    ]


def get_headings(metric: str) -> list[str]:
    return [metric, "difference", "improved", "regressed", "tokens", "ms"]


def build_metric_rows(section: TaskReport, metric: str) -> Iterator[MetricRow]:
    for method in section.methods:
        result, seconds = method.metrics[metric], method.seconds_per_question
        comparison = result.versus_plain
        changes = (comparison.difference, comparison.fixed, comparison.broken) if comparison else [""] * 3
        costs = [
            "" if value is None or metric != section.metrics[0] else f"{value:.{decimals}f}"
            for value, decimals in ((method.mean_tokens, 1), (seconds and 1000 * seconds, 0))
        ]
        yield MetricRow(method.name, [f"{100 * result.score:.1f}", *map(str, changes), *costs], comparison)


def format_detector_cells(result: DetectorResult) -> list[str]:
    return [
        _format_estimate(result.auroc, 1, 3),
        _format_estimate(result.wrong_removed, 100, 0),
        _format_estimate(result.calibration_error, 1, 3) if result.calibration_error else "",
    ]


def _format_estimate(estimate: Estimate, scale: int, decimals: int) -> str:
    numbers = (estimate.value, estimate.low, estimate.high)
    value, low, high = (f"{scale * number:.{decimals}f}" for number in numbers)
    return f"{value} [{low}, {high}]"


def print_report(report: Report, console: Console) -> None:
    def print_lines(*lines: str, style: str = "") -> None:
        for line in lines:
            console.print(Text(escape_control_characters(line), style))

    print_lines(f"{report.model} ({report.setup})", style="bold")
    for section in report.sections:
        print_lines("", format_task_title(section), style="bold")
        console.print(_build_task_table(section))
        print_lines(*section.notes)
    for detection in report.detection:
        print_lines("", format_detection_title(detection), style="bold")
        if detection.detectors:
            console.print(_build_detection_table(detection))
        print_lines(*detection.notes)
    if grounding := report.grounding:
        print_lines("", format_grounding_title(grounding), style="bold")
        console.print(_build_grounding_table(grounding))
        print_lines(*grounding.notes, format_grounding_legend(grounding))
    console.print()
    if report.sections:
        print_lines(LEGEND)
    if report.detection:
        print_lines(DETECTION_LEGEND)
    print_lines(*report.conclusions, style="bold")


def _create_table(name_heading: str, headings: Iterable[str]) -> Table:
    columns = [Column(heading, justify="right", no_wrap=True) for heading in headings]
    name_column = Column(name_heading, overflow="fold")
    return Table(name_column, *columns, box=box.SIMPLE_HEAD, padding=0, show_edge=False)


def _build_detection_table(detection: DetectionReport) -> Table:
    table = _create_table("detector", DETECTION_HEADINGS)
    for result in detection.detectors:
        table.add_row(result.name, *map(Text, format_detector_cells(result)))
    return table


def _build_grounding_table(grounding: GroundingReport) -> Table:
    table = _create_table("", GROUNDING_HEADINGS)
    for result in grounding.results:
        table.add_row(*map(Text, [escape_control_characters(result.name), *format_grounding_cells(result)]))
    return table


def _build_task_table(section: TaskReport) -> Table:
    table = _create_table("method", get_headings(section.metrics[0]))
    for metric in section.metrics:
        if metric != section.metrics[0]:
            table.add_row()
            table.add_row("", metric, style="bold")
        for row in build_metric_rows(section, metric):
            color = _COLORS[row.comparison.verdict] if row.comparison else ""
            table.add_row(*map(Text, [escape_control_characters(row.method_name), *row.cells]), style=color)
    return table
